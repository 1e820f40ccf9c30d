import numpy as np
import pytest

from edgemp.deployment.candidates import agreement_of
from edgemp.support.progress import no_progress
from edgemp.trust.auditing import Auditor, screened
from tests.trust import bundles

ROWS = bundles.rows(1000)


def test_the_errors_are_against_the_source_model_on_held_out_rows():
    """The exact moments are the oracle. A change to the last bias, such as rounding makes, must count."""
    bundle, other = bundles.healthy(), bundles.healthy(last_scale=1.1, last_bias=(0.5, -0.5))
    log = screened(bundle, ROWS)
    auditor = Auditor(bundle, log, masks=bundles.QUICK_MASKS, held_out_only=True)
    (mean, variance), (moved, _) = (bundles.exact_moments(each, ROWS[log.held_out]) for each in (bundle, other))
    agreement = agreement_of(other, auditor, no_progress)
    assert agreement.median == pytest.approx(0.1, abs=0.03)
    assert agreement.moments.mean_error == pytest.approx(np.median(np.abs(moved - mean) / np.sqrt(variance)), rel=0.15)
    assert not agreement.within_tolerance
    assert agreement_of(bundle, auditor, no_progress).within_tolerance
    assert not np.isin(auditor.baseline().rows.inputs[:, 0], ROWS[log.fitted, 0]).any()
