"""What kernels need and Numba lacks: streams of bits, short vectors and calls to C."""
