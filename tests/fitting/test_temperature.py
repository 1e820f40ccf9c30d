import numpy as np
import pytest
from scipy.special import softmax

import edgemp
from edgemp import EdgempError, Status, reference
from edgemp.graph.layers import Softmax
from edgemp.methods import Method
from edgemp.predictor import Predictor
from tests.networks import affine, bundle_of, ensemble, mlp
from tests.trust.bundles import rows

INPUTS = rows(3000)


def classifier(rate, gain, seed=0):
    return bundle_of(Softmax(sources=(affine(mlp((3, 12, 4), rate=rate, seed=seed).network.output, gain),)))


def labels_from(probabilities):
    return (np.random.default_rng(0).random((len(probabilities), 1)) > probabilities.cumsum(1)).sum(1)


def test_the_temperature_that_made_the_labels_is_found(tmp_path):
    logits = reference.plain(mlp((3, 12, 4), rate=0).network, INPUTS)
    edgemp.calibrate(classifier(0, gain=6), INPUTS, labels_from(softmax(2 * logits, 1))).save(tmp_path / "a.emp")
    bundle = edgemp.load(tmp_path / "a.emp")
    temperature, held_out = bundle.calibration.temperature, bundle.calibration.held_out
    assert temperature == pytest.approx(3, rel=0.07)
    assert held_out["after"]["calibration_error"] < 0.06 < 0.1 < held_out["before"]["calibration_error"]
    plain = Predictor(bundle, Method("plain"))
    np.testing.assert_allclose(plain(INPUTS)[0], softmax(6 * logits / temperature, 1), atol=1e-5)
    assert plain.status([99, 0, 0]) == Status.INPUT_OUT_OF_RANGE
    assert Predictor(bundle, Method()).status(INPUTS[0]) == Status.NO_UNCERTAINTY


def test_the_means_of_an_ensemble_with_dropout_are_what_is_fitted():
    def members(gain):
        return ensemble(classifier(0.2, gain), classifier(0, gain, seed=1))

    wanted = Predictor(members(2), Method())(INPUTS)[0]
    bundle = edgemp.calibrate(members(8), INPUTS, labels_from(wanted))
    mean, variance = Predictor(bundle, Method())(INPUTS)
    assert np.abs(mean - wanted).mean() < 0.015
    expected = reference.expected(bundle, INPUTS[:8], Method())
    np.testing.assert_allclose(np.c_[mean, variance][:8], np.c_[expected.mean, expected.variance], atol=1e-3)


def test_a_log_without_mistakes_does_not_make_the_model_certain():
    bundle = classifier(0, gain=6)
    right = reference.plain(bundle.network, INPUTS[:60]).argmax(1)
    assert edgemp.calibrate(bundle, INPUTS[:60], right).calibration.temperature > 0.2


@pytest.mark.parametrize("label", [4, -1, 0.5])
def test_what_is_no_label_is_refused(label):
    with pytest.raises(EdgempError, match="for row 7, but a class label is a whole number from 0 to 3"):
        edgemp.calibrate(classifier(0, gain=6), INPUTS[:60], np.where(np.arange(60) == 7, label, np.arange(60) % 4))


@pytest.mark.parametrize(("numbers", "message"), [([0, 1, 3, 2], "nearly always labelled"), ([2] * 4, "label is 2")])
def test_labels_in_another_order_or_of_one_class_are_refused(numbers, message):
    bundle = classifier(0, gain=6)
    with pytest.raises(EdgempError, match=message):
        edgemp.calibrate(bundle, INPUTS, np.take(numbers, reference.plain(bundle.network, INPUTS).argmax(1)))
