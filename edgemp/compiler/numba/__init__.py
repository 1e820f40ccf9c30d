"""The back end that makes Numba functions."""
