import numpy as np
import pytest

from edgemp.trust.holdout import held_out_rows


def test_whole_runs_are_held_out_where_there_are_enough():
    held = held_out_rows([100] * 20).reshape(20, 100)
    assert (held.all(1) == held.any(1)).all()
    assert held.all(1).sum() == 4


@pytest.mark.parametrize("lengths", [[1000] * 5, [5000], [10] * 9 + [4910], [10, 10, 4910] + [10] * 7])
def test_few_or_uneven_runs_give_a_fifth_of_each_part_of_the_log(lengths):
    held = held_out_rows(lengths)
    assert held.reshape(5, -1).mean(1) == pytest.approx(0.2)
    assert np.count_nonzero(np.diff(held)) <= 20
