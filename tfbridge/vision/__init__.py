"""Decoding images, and cutting views out of them."""
