"""Numba kernels that decode just the part of an ordinary JPEG that a crop needs.

An ordinary JPEG has one sequential, Huffman-coded scan of 8-bit grey or YCbCr. The scan stores it
as MCUs (minimum coded units): one to four 8 x 8 blocks of luma, and then one of each chroma.

`decoder` runs the stages: `header`, `huffman` (lookup tables), `scan` (entropy decoding), `dct`,
and `colour` (upsampling and conversion to RGB).
"""
