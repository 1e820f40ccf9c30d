"""Numba, C and the reference agree on convolutions and pools."""

import numpy as np
import pytest

from edgemp import EdgempError, reference
from edgemp.compiler.instruction_sets import INSTRUCTION_SETS
from edgemp.compiler.language import ir
from edgemp.compiler.plan.entries import Planner
from edgemp.compiler.plan.passes.memory import workspace_size
from edgemp.methods import Method
from edgemp.predictor.calls import Predictor
from tests.compiler.test_agreement import assert_all_agree, assert_moments_agree
from tests.convolutional import Maps, image, sensors, sequence
from tests.networks import refined


def test_both_back_ends_agree_on_every_entry_point(build_header):
    bundle = sensors(rows=3)
    assert_all_agree(bundle, Method(), build_header(bundle, Method(), "helium"))


@pytest.mark.parametrize(
    ("build", "method", "instruction_set"),
    [(image, "skew", "neon"), (image, "mc", "scalar"), (sequence, "adjoint", "scalar"), (sequence, "diagonal", "neon")],
)
def test_c_agrees_with_the_reference(build, method, instruction_set, build_header):
    bundle, method = build(rows=3), Method(method, samples=5)
    header, expected = (
        build_header(bundle, method, instruction_set),
        reference.expected(bundle, bundle.test_inputs, method),
    )
    assert_moments_agree(expected, *header.predict(bundle.test_inputs)[:2])
    np.testing.assert_allclose(header.linearize(bundle.test_inputs)[2], expected.jacobian, atol=1e-3)


def test_a_correction_reads_each_channel_once(build_header):
    bundle = refined(Maps(2, 30).convolve(4, 3).drop().convolve(6, 3, 2).activate().bundle(2, rows=3))
    assert bundle.refinement.corrections["skew"].values.shape[1] == 4 + 6
    found = build_header(bundle, Method(), "neon").predict(bundle.test_inputs)
    assert_moments_agree(reference.expected(bundle, bundle.test_inputs, Method()), *found[:2])


def sizes(length, method):
    maps = Maps(2, length).convolve(8, 3, padding=1).activate().drop().convolve(8, 3, groups=2).pool("max", 2)
    planner = Planner(maps.pool_to("mean").bundle(2, rows=1), Method(method), INSTRUCTION_SETS["scalar"])
    entries = [planner.predict(), planner.linearize()]
    return np.array([workspace_size(entries), sum(constant.size for constant in ir.constants(entries))])


@pytest.mark.parametrize("method", ["skew", "mc"])
def test_memory_grows_in_line_with_the_positions(method):
    assert (sizes(100_000, method) < 10.1 * sizes(10_000, method)).all()


def test_a_large_image_takes_no_input_covariance():
    bundle = Maps(1, 130, 130).pool("mean", 10).drop().bundle(2, rows=1)
    with pytest.raises(EdgempError, match="Give input_variance"):
        Predictor(bundle, Method())(bundle.test_inputs, input_covariance=np.eye(2))
