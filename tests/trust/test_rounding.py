from dataclasses import replace

import pytest

import edgemp
from edgemp.trust.moments import Rows
from edgemp.trust.rounding import rounding_error
from tests.trust import bundles

ROWS = bundles.rows(200)
SOURCE = bundles.healthy()
OUTPUTS, _ = bundles.exact_moments(SOURCE, ROWS)


@pytest.mark.parametrize("wild", [1, 1e7])
@pytest.mark.parametrize("share", [0.02, 0.2])
def test_each_output_is_measured_against_a_spread_that_a_wild_row_cannot_inflate(share, wild):
    rows = ROWS.copy()
    rows[5] *= wild
    error = rounding_error(bundles.healthy(last_bias=(0, share * OUTPUTS[:, 1].std())), SOURCE, Rows(rows))
    assert (error.output, error.within_tolerance) == (1, share < 0.05)
    assert error.rms == pytest.approx(share, rel=0.05)


def test_a_quantised_source_is_held_to_the_outputs_that_it_kept_of_the_model():
    source = edgemp.quantize(replace(SOURCE, test_inputs=ROWS, test_outputs=OUTPUTS), ROWS, "float16")
    ruined = replace(source, test_outputs=OUTPUTS * [1, 2])
    assert rounding_error(source, source, Rows(ROWS)).rms < 0.005
    assert not rounding_error(ruined, ruined, Rows(ROWS)).within_tolerance
