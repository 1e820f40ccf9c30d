import numpy as np
import pytest

from edgemp.deployment.candidates import judge_for
from edgemp.support.progress import no_progress
from edgemp.trust.auditing import Auditor
from tests.trust import bundles

ROWS = bundles.rows(200)


def test_the_errors_are_against_the_float32_model():
    """The exact moments are the oracle. A change to the last bias, such as rounding makes, must count."""
    bundle, other = bundles.healthy(), bundles.healthy(last_scale=1.1, last_bias=(0.5, -0.5))
    judge = judge_for(Auditor(bundle, ROWS, None, None, bundles.QUICK_MASKS, 0), no_progress)
    (mean, variance), (moved, _) = (bundles.exact_moments(each, ROWS) for each in (bundle, other))
    errors = judge(other, "skew")
    assert errors.median == pytest.approx(0.1, abs=0.03)
    assert errors.mean == pytest.approx(np.median(np.abs(moved - mean) / np.sqrt(variance)), rel=0.15)
    assert not errors.within_tolerance
    assert judge(bundle, "skew").within_tolerance
