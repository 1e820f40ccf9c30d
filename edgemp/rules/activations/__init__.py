"""Each activation function's value, its slope, and its moments under a normal input."""
