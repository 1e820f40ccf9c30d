"""Text that came from a file or a device."""


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(filter(str.isprintable, text))
