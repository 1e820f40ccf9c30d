"""The status bits that every prediction returns, in Python and in C."""

from enum import IntFlag


class Status(IntFlag):
    """A status of 0 means that the result can be used."""

    NOT_FINITE = 1
    """An input is not finite, or a value overflowed or left its domain. The means are NaN and variances infinite."""
    NO_UNCERTAINTY = 2
    """There is neither dropout nor sensor noise. The means are valid, and the variances are infinite."""
    INPUT_OUT_OF_RANGE = 4
    """The input lies outside what `guard` or `calibrate` saw."""
    VARIANCE_HIGH = 8
    """A variance is above a calibrated bundle's threshold."""
    UNFAMILIAR = 16
    """The input is far from the rows that `guard` saw."""
    MODEL_MISMATCH = 32
    """Recent measurements do not fit the predictions. Only a monitor sets this."""


UNUSABLE = int(Status.NOT_FINITE | Status.NO_UNCERTAINTY)
"""With these bits the variances are infinite."""
