"""The back end that writes a C header."""
