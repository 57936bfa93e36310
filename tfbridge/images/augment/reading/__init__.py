"""Compiling torchvision's and timm's transform objects to code for the kernels.

A step is one such object, such as a `Resize`. Its reader is the function that returns its code.
Neither library is imported: a step can only be of a class whose module is already loaded.
"""
