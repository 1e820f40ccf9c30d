"""On a core without an FPU, carry the results of int8 products on in whole numbers.

A step that has an integer rule, and whose operands are held in fixed point, is planned in both forms. Later steps read
whichever they can, and pruning removes the rest. So conversions appear only where a layer has no integer rule.
"""
