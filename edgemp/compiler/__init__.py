"""Turn a bundle and a method into a program of rule calls, and print that for Numba or as C.

`plan` is the way in. `language` reads the rules; `c` and `numba` spell the result.
"""
