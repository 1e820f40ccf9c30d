"""The package's version, which headers and reports also state."""

VERSION = "0.3.0"
