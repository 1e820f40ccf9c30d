"""Make text from a file or a device safe to show."""


def printable(text: str) -> str:
    """Remove the control characters that a terminal would obey."""
    return "".join(filter(str.isprintable, text))
