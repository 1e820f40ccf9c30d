import numpy as np
import pytest
import torch

from edgemp import EdgempError
from edgemp.support.arrays import as_float32, as_rows


@pytest.mark.parametrize(
    "values",
    [
        [[1, 2], [3, 4]],
        np.array([[1, 3], [2, 4]], np.float32).T,
        np.array([[1, 2], [3, 4]], ">f4"),
        torch.tensor([[1, 2], [3, 4]], dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_real_numbers_become_contiguous_float32(values):
    array = as_float32(values, "x")
    assert (array.tolist(), array.dtype, array.flags.c_contiguous) == ([[1, 2], [3, 4]], np.float32, True)


@pytest.mark.parametrize("values", [None, "12", [[1], [2, 3]], [1j], torch.zeros(2, device="meta")])
def test_anything_else_is_refused(values):
    with pytest.raises(EdgempError, match=r"^speed must"):
        as_float32(values, "speed")


def test_a_vector_is_a_row_or_the_only_column():
    assert as_rows([1, 2], 2, "x").shape == (1, 2)
    assert as_rows([1, 2], 1, "x").shape == (2, 1)


@pytest.mark.parametrize(
    ("values", "reason"),
    [([1, 2, 3, 4], "shape"), (np.zeros((0, 2)), "one or more"), ([[0, 0], [1e39, 0]], r"x\[1, 0\] is inf")],
)
def test_unusable_rows_are_refused(values, reason):
    with pytest.raises(EdgempError, match=reason):
        as_rows(values, 2, "x")
