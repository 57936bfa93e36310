"""What kernels need and Numba lacks: operations on bits, short vectors and calls to C.

Each is a Numba intrinsic: a function that gets the Numba types of a call's arguments, and returns
the call's signature and a function that generates its LLVM instructions.
"""
