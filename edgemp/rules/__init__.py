"""Each numeric rule, once, in the small subset of Python that `language` describes.

Rules are never called. The compiler reads their source and prints it for Numba and as C.
"""
