"""The fast backend: kernels that run without the GIL, and defer to the reference when in doubt."""
