import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from edgemp.trust.classes import class_scores

RANDOM = np.random.default_rng(0)
LOGITS = 2 * RANDOM.normal(size=(6000, 4))
LABELS = (LOGITS + RANDOM.gumbel(size=LOGITS.shape)).argmax(1)


@pytest.mark.parametrize("sharpness", [1, 3])
def test_the_scores_are_scikit_learns_and_show_overconfidence(sharpness):
    probabilities = softmax(sharpness * LOGITS, axis=1)
    scores = class_scores(probabilities, LABELS)
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(LABELS, probabilities.argmax(1)))
    assert scores.nll == pytest.approx(metrics.log_loss(LABELS, probabilities), rel=1e-3)
    assert scores.commonest_share == pytest.approx(0.25, abs=0.02)
    assert scores.calibration_error < 0.02 if sharpness == 1 else scores.calibration_error > 0.15
