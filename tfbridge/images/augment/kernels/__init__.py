"""The Numba kernels of `Images`, which must give what `augment/reference.py` gives.

An image is a flat int32 array with a pixel in each element, red in the lowest byte. The highest
byte means nothing. After the last pixel there is room for a vector, so loops may overrun a row.

The function of an operation takes an image, the operation's row, and an image for the result. It
may overwrite its input. It returns True, as its caller sees an error only as a result of 0.
"""
