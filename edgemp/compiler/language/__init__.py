"""The subset of Python that rules are written in, and the typed IR that it becomes."""
