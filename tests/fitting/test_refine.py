import re
import sys
from dataclasses import replace

import numpy as np
import pytest

import edgemp
from edgemp import EdgempError, cli, reference
from edgemp.bundle.refinement import Refinement
from edgemp.compiler.c.header import Header
from edgemp.fitting import refining, regression
from edgemp.graph.layers import Slice, Softmax
from edgemp.methods import Method
from edgemp.predictor import Predictor
from edgemp.trust.auditing import Auditor, screened
from tests.networks import bundle_of, calibrated, ensemble, in_int8, mlp, refined

NETWORK = mlp((2, 24, 24, 24, 2), rate=0.3)
ROWS, OTHER_ROWS = np.split(np.random.default_rng(0).normal(size=(230, 2)).astype(np.float32), [200])


@pytest.fixture(scope="module", autouse=True)
def small_budget():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(refining, "_MOST_EXAMPLES", 4_000)
        patch.setattr(regression, "_ITERATIONS", 300)
        yield


@pytest.fixture(scope="module")
def fitted():
    return edgemp.refine(NETWORK, ROWS)


def std_error(bundle, method, rows, true_std):
    return np.median(np.abs(np.sqrt(Predictor(bundle, Method(method))(rows)[1]) / true_std - 1))


def sampled_std(bundle, rows, masks=4_000):
    """With NumPy's own random numbers."""
    random = np.random.default_rng(1)

    def drop(site, values):
        return values * (random.random(values.shape) >= site.rate) / (1 - site.rate)

    noise = 0 if bundle.input_variance is None else np.sqrt(bundle.input_variance)
    points = rows + noise * random.normal(size=(masks, *rows.shape))
    return reference.sampling.run(bundle.network, points, drop).std(0)


def test_the_quick_method_becomes_accurate_near_the_rows_and_far_from_them(fitted):
    rows = np.vstack([OTHER_ROWS, 2.5 * OTHER_ROWS])
    true_std = sampled_std(NETWORK, rows)
    assert std_error(fitted, "diagonal", rows, true_std) < 0.025 < 0.05 < std_error(NETWORK, "diagonal", rows, true_std)


def test_the_command_repeats_the_fit_for_a_seed_and_reports_it(fitted, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    refined(NETWORK).save("model.emp")
    np.save("x.npy", ROWS)
    for command in ("refine model.emp --inputs x.npy -o new.emp", "inspect new.emp"):
        monkeypatch.setattr(sys, "argv", ["edgemp", *command.split()])
        with pytest.raises(SystemExit, match="0"):
            cli.main()
    assert edgemp.load("new.emp").sha256 == fitted.sha256
    output = capsys.readouterr().out
    before, after = map(float, re.search(r"diagonal +([\d.]+)% / \S+ +([\d.]+)%", output).groups())
    assert after < before / 2
    assert re.search("Refined: .*diagonal", output)


def test_frozen_sensor_noise_is_fitted_and_a_quantised_bundle_gets_small_tables():
    bundle = in_int8(mlp((2, 16, 2), "tanh", rate=0, input_variance=[1, 1]), ROWS)
    result, true_std = edgemp.refine(bundle, ROWS), sampled_std(bundle, OTHER_ROWS)
    assert result.refinement.corrections["diagonal"].values.dtype == np.int8
    assert std_error(result, "diagonal", OTHER_ROWS, true_std) < 0.05
    assert (
        np.median(np.abs(reference.expected(bundle, OTHER_ROWS, Method("diagonal")).variance ** 0.5 / true_std - 1))
        > 0.1
    )


def test_each_member_of_an_ensemble_is_corrected_if_it_has_noise():
    quiet = mlp((2, 4, 2), rate=0)
    result = edgemp.refine(ensemble(quiet, NETWORK), ROWS)
    assert result.refinement.corrections.keys() <= {"skew 1", "adjoint 1", "diagonal 1"}
    before, after = (
        reference.expected(each, OTHER_ROWS, Method("diagonal")).variance
        for each in (replace(result, refinement=None), result)
    )
    own = reference.expected(NETWORK, OTHER_ROWS, Method("diagonal")).variance + 2 * (after - before)
    assert np.median(np.abs(np.sqrt(own) / sampled_std(NETWORK, OTHER_ROWS) - 1)) < 0.025
    assert edgemp.refine(ensemble(quiet, mlp((2, 4, 2), rate=0, seed=1)), ROWS).refinement.corrections == {}


def test_a_sliced_softmax_is_refused():
    bundle = bundle_of(Slice(sources=(Softmax(sources=(NETWORK.network.output,)),), start=0, stop=1))
    with pytest.raises(EdgempError, match="without the softmax"):
        edgemp.refine(bundle, ROWS)


def test_an_exact_method_is_left_alone_and_costs_nothing():
    bundle = mlp((2, 24, 2))
    result = edgemp.refine(bundle, ROWS)
    assert result.refinement.corrections == {}
    before, after = (Header(each, Method(), "scalar") for each in (bundle, result))
    assert (after.weight_bytes, after.workspace_bytes) == (before.weight_bytes, before.workspace_bytes)


def test_external_weights_have_room_for_a_correction_that_was_left_out(fitted):
    bare = replace(NETWORK, refinement=Refinement({}, {}))
    with_one, without = (Header(each, Method("diagonal"), "scalar", external_weights=True) for each in (fitted, bare))
    assert with_one.text == without.text
    assert with_one.weights() != without.weights()


@pytest.mark.parametrize("method", ["skew", "diagonal"])
def test_the_noise_of_a_call_is_added_uncorrected(method):
    def added(bundle):
        quiet, noisy = (reference.expected(bundle, ROWS[:4], Method(method), v * np.eye(2)) for v in (0, 0.01))
        return noisy.variance - quiet.variance

    bundle = mlp((2, 8, 8, 2), "leaky_relu")
    np.testing.assert_allclose(added(refined(bundle)), added(bundle), rtol=1e-6)


def test_the_audit_judges_a_classifiers_corrected_logits(fitted):
    classifier = replace(bundle_of(Softmax(sources=(NETWORK.network.output,))), refinement=fitted.refinement)
    auditor = Auditor(classifier, screened(classifier, OTHER_ROWS), masks=4_000)
    assert auditor.baseline().score(classifier, Method("diagonal"))[1].median_error < 0.025


@pytest.mark.parametrize(
    ("bundle", "rows", "message"),
    [
        (NETWORK, ROWS[:19], "at least 20 rows"),
        (NETWORK, np.tile(ROWS[:3], (50, 1)), "too alike"),
        (NETWORK, 1 + 1e-7 * ROWS, "too alike"),
        (NETWORK, ROWS[:, :1], "rows of 2 values"),
        (mlp((2, 4, 1), rate=0), ROWS, "neither dropout nor frozen sensor noise"),
        (calibrated(NETWORK), ROWS, "order of the steps"),
    ],
)
def test_refusals_name_their_cause(bundle, rows, message):
    with pytest.raises(EdgempError, match=message):
        edgemp.refine(bundle, rows)


def test_a_correction_for_another_network_is_refused(fitted):
    with pytest.raises(EdgempError, match="does not fit the network"):
        replace(fitted, input_variance=[1, 1])
