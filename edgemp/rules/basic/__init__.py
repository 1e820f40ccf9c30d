"""Rules that any part of a plan may use: elementary functions, rows of floats, and the caller's arrays."""
