"""Reading torchvision's and timm's transform objects as code for the kernels.

Neither library is imported: a step can only be of a class whose module is already loaded. A
step's reader takes a `Picture`, and the step's attributes by their names. It changes the picture
as the step would, and returns the step's code, or raises `Unknown`.
"""
