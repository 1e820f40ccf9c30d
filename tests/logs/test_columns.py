"""Data frames are matched to a bundle's names, as tables are."""

import numpy as np
import pandas as pd
import pytest

import edgemp
from tests.trust import bundles

BUNDLE = bundles.healthy(input_names=("angle", "speed", "load"), output_names=("u", "v"))
INPUTS = bundles.rows(200)
TRUTH = bundles.observed(BUNDLE, INPUTS, 2, 0.1)
LOG = pd.DataFrame(np.hstack([INPUTS, TRUTH]), columns=["Angle", "speed", "load", "u", "v"]).iloc[:, ::-1]


def test_predictions_follow_the_names():
    predictor = edgemp.compile(BUNDLE)
    np.testing.assert_array_equal(predictor(LOG.assign(note="text")), predictor(INPUTS))
    np.testing.assert_array_equal(predictor(LOG.iloc[3]), predictor(INPUTS[3]))


@pytest.mark.filterwarnings("error")
def test_a_frame_without_names_is_taken_in_order():
    predictor = edgemp.compile(BUNDLE)
    np.testing.assert_array_equal(predictor(pd.DataFrame(INPUTS)), predictor(INPUTS))


def test_other_names_are_refused():
    predictor = edgemp.compile(BUNDLE)
    with pytest.raises(edgemp.EdgempError, match=r"no column has one of the names 'angle'.* It has 'a', 'b', 'c'"):
        predictor(pd.DataFrame(INPUTS, columns=["a", "b", "c"]))
    with pytest.raises(edgemp.EdgempError, match="x: no column is named 'load'"):
        predictor(LOG.drop(columns="load"))


def test_calibration_and_audit_follow_the_names():
    assert edgemp.calibrate(BUNDLE, LOG, LOG).sha256 == edgemp.calibrate(BUNDLE, INPUTS, TRUTH).sha256
    named, ordered = (edgemp.audit(BUNDLE, *data, masks=bundles.QUICK_MASKS) for data in ((LOG, LOG), (INPUTS, TRUTH)))
    assert named.accuracy == ordered.accuracy


@pytest.mark.parametrize("step", [edgemp.quantize, edgemp.guard])
def test_the_other_steps_follow_the_names(step):
    assert step(BUNDLE, LOG).sha256 == step(BUNDLE, INPUTS).sha256
