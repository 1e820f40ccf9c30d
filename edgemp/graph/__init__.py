"""A network as a graph of layers, and what the compiler and the reference must agree on about it."""
