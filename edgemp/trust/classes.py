"""Judge a classifier's probabilities against class labels."""

from dataclasses import dataclass

import numpy as np

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float64
from edgemp.trust.moments import RowNumbers
from edgemp.trust.screening import ScreenedLog

_BINS = 10
_ROWS_IN_A_BIN = 30
_LEAST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class ClassScores:
    accuracy: float
    """This is the fraction of the rows whose likeliest class is the true one."""
    commonest_share: float
    """This is the accuracy of always answering with the commonest class."""
    confidence: float
    """This is the mean probability of the likeliest class. For a calibrated classifier it equals the accuracy."""
    calibration_error: float
    """This is the mean gap between confidence and accuracy, over groups of rows with a like confidence."""
    nll: float
    reliability: list[tuple[float, float]]
    """Each group's confidence and accuracy are listed here, from the least confident up."""


def class_labels(log: ScreenedLog, rows: RowNumbers, classes: int) -> RowNumbers:
    """Return the truth of these rows as class labels."""
    assert log.truth is not None
    labels = log.truth[rows, 0]
    if not (is_label := np.isin(labels, np.arange(classes))).all():
        raise EdgempError(
            f"The truth has {labels[is_label.argmin()]:g} for {log.source.origin(rows[is_label.argmin()])},"
            f" but a class label is a whole number from 0 to {classes - 1}."
            " If the labels count from 1, subtract 1. If the row has no label, make it NaN."
        )
    return np.asarray(labels, np.intp)


def class_scores(probabilities: Float64, labels: RowNumbers) -> ClassScores:
    """Score probabilities (rows, classes) against a label for each row."""
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == labels
    groups = np.array_split(np.argsort(confidence), np.clip(len(labels) // _ROWS_IN_A_BIN, 1, _BINS))
    reliability = [(float(confidence[rows].mean()), float(is_right[rows].mean())) for rows in groups]
    return ClassScores(
        accuracy=float(is_right.mean()),
        commonest_share=float(np.bincount(labels).max() / len(labels)),
        confidence=float(confidence.mean()),
        calibration_error=float(np.mean([abs(sure - right) for sure, right in reliability])),
        nll=float(log_losses(probabilities, labels).mean()),
        reliability=reliability,
    )


def log_losses(probabilities: Float64, labels: RowNumbers) -> Float64:
    """Return each row's negative log-probability of its true class."""
    of_true_class = probabilities[np.arange(len(labels)), labels]
    return np.asarray(-np.log(np.maximum(of_true_class, _LEAST_PROBABILITY)))
