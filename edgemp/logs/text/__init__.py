"""Read text tables, however they were saved. The separator, header and decimal mark are found from the file."""

from edgemp.logs.text.lines import text_blocks

__all__ = ["text_blocks"]
