"""Read rows of numbers from arrays, data frames, and the files that robots write."""

from edgemp.logs.converting import Columns, as_log
from edgemp.logs.log import Log
from edgemp.logs.pairing import paired
from edgemp.logs.writing import write_table

__all__ = ["Columns", "Log", "as_log", "paired", "write_table"]
