"""The kernels of `Images`, which equal `python/augment.py`.

An image is a flat int32 array with a pixel in each element, red in the lowest byte. The highest
byte means nothing. After the last pixel there is room for a vector, so loops may overrun a row.
"""
