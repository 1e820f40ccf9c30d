"""The status bits that every prediction returns, in Python and in C."""

from enum import IntFlag


class Status(IntFlag):
    """A status of 0 means that the result can be used."""

    NOT_FINITE = 1
    """A non-finite input, an overflow, or a value outside a function's domain. Means are NaN and variances infinite."""
    NO_UNCERTAINTY = 2
    """Neither dropout nor sensor noise. Means are valid and variances infinite."""
    INPUT_OUT_OF_RANGE = 4
    """The input lies outside what `guard` or `calibrate` saw."""
    VARIANCE_HIGH = 8
    """A variance is above a calibrated bundle's threshold."""
    UNFAMILIAR = 16
    """The input is far from the rows that `guard` saw."""
    MODEL_MISMATCH = 32
    """From a monitor only: recent measurements do not fit the predictions."""


UNUSABLE = int(Status.NOT_FINITE | Status.NO_UNCERTAINTY)
"""With these bits the variances are infinite."""
