"""Turn a bundle and a method into a program of rule calls, and print that for Numba or as C.

`plan` is the way in. `translate` reads the rules; `print_c` and `print_llvm` spell the result.
"""
