"""Scalers and names."""

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing

import edgemp
from tests.importers import models
from tests.importers.models import ROWS, Model, masked_bundle, masked_model

PHYSICAL = 5 + ROWS.astype(np.float64) * [1, 10, 0.1, 100]


@pytest.mark.parametrize(
    "make",
    [
        preprocessing.StandardScaler,
        lambda: preprocessing.StandardScaler(with_mean=False),
        lambda: preprocessing.StandardScaler(with_std=False),
        lambda: preprocessing.MinMaxScaler((-1, 1)),
        preprocessing.RobustScaler,
        preprocessing.MaxAbsScaler,
    ],
)
def test_fitted_scalers_do_what_scikit_learn_does(make):
    model, into, out_of = models.sequential(), make().fit(PHYSICAL), make().fit(PHYSICAL[:, :2])
    bundle = edgemp.freeze(model, PHYSICAL, input_scaler=into, output_scaler=out_of)
    expected = out_of.inverse_transform(masked_model(model, into.transform(PHYSICAL).astype(np.float32)))
    np.testing.assert_allclose(masked_bundle(bundle, PHYSICAL), expected, rtol=1e-4, atol=1e-4)


def test_a_small_signal_on_a_large_offset_keeps_its_digits():
    model, rows = models.sequential(), np.float32(1e6) + ROWS
    bundle = edgemp.freeze(model, rows, input_scaler=(1e6, 0.7))
    expected = masked_model(model, (rows - np.float32(1e6)) / np.float32(0.7))
    np.testing.assert_allclose(masked_bundle(bundle, rows), expected, atol=1e-5)


def test_without_inputs_the_test_rows_are_drawn_in_physical_units():
    bundle = edgemp.freeze(models.sequential(), input_scaler=([100] * 4, [2] * 4))
    assert np.abs(bundle.test_inputs - 100).max() < 10


def test_an_output_scaled_by_ten_has_a_hundred_times_the_variance():
    plain = edgemp.freeze(Model(Model.mlp), ROWS)
    variance = edgemp.compile(plain, "diagonal")(ROWS)[1]
    for scaled in (
        edgemp.freeze(Model(lambda m, x: 10 * m.mlp(x)), ROWS),
        edgemp.freeze(Model(Model.mlp), ROWS, output_scaler=(3, 10)),
    ):
        np.testing.assert_allclose(edgemp.compile(scaled, "diagonal")(ROWS)[1], 100 * variance, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_scaler": ([0] * 3, [1] * 3)}, "3 means and 3 scales, but 4"),
        ({"output_scaler": (0, [1, 0])}, "scale of 0"),
        ({"input_scaler": (np.nan, 1)}, "not finite"),
        ({"input_scaler": preprocessing.StandardScaler()}, "fitted scaler"),
        ({"input_scaler": preprocessing.MinMaxScaler(clip=True).fit(ROWS)}, "clips"),
        ({"input_names": ["a", "b"]}, "4 different names"),
        ({"output_names": 5}, "list of names"),
        ({"input_variance": [1, 2]}, "input_variance has shape"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.freeze(models.sequential(), ROWS, **options)


def test_rows_far_from_their_scaler_are_refused():
    with pytest.raises(edgemp.EdgempError, match=r"Column 2 of inputs lies \d+ scales"):
        edgemp.freeze(models.sequential(), ROWS, input_scaler=preprocessing.StandardScaler().fit(PHYSICAL))


def test_a_data_frame_gives_its_names_or_is_matched_to_them():
    frame = pd.DataFrame(ROWS, columns=list("abcd"))
    bundle = edgemp.freeze(models.sequential(), frame)
    assert bundle.input_names == ("a", "b", "c", "d")
    assert edgemp.freeze(models.sequential(), frame[list("dcba")], input_names=list("abcd")).sha256 == bundle.sha256


def test_a_scaler_fitted_on_named_columns_gives_their_order():
    frame = pd.DataFrame(PHYSICAL, columns=list("dbca"))
    expected = edgemp.freeze(models.sequential(), frame, input_scaler=preprocessing.StandardScaler().fit(PHYSICAL))
    for scaler in (preprocessing.StandardScaler().fit(frame), (frame.mean(), frame.std(ddof=0))):
        bundle = edgemp.freeze(models.sequential(), frame[list("abcd")], input_scaler=scaler)
        assert bundle.input_names == tuple("dbca")
        np.testing.assert_allclose(bundle.test_outputs, expected.test_outputs, atol=1e-4)
        with pytest.raises(edgemp.EdgempError, match="in the order"):
            edgemp.freeze(models.sequential(), frame, input_scaler=scaler, input_names=list("abcd"))


def test_a_log_gives_its_names_and_may_have_gaps():
    run = np.where(np.arange(40)[:, None] == 0, np.nan, ROWS)
    bundle = edgemp.freeze(models.sequential(), edgemp.Log([run, ROWS], list("abcd")))
    assert (bundle.input_names, bundle.made_up_rows) == (tuple("abcd"), False)
    np.testing.assert_array_equal(bundle.test_inputs[0], ROWS[1])


def test_a_column_that_float32_cannot_resolve_is_refused():
    rows = ROWS + np.array([0, 1.7e9, 0, 0])
    with pytest.raises(edgemp.EdgempError, match=r"column 1.*float32"):
        edgemp.freeze(models.sequential(), rows, input_scaler=(rows.mean(0), rows.std(0)))


def test_a_scaler_s_labels_must_agree_with_its_use():
    frame = pd.DataFrame(PHYSICAL, columns=list("abcd"))
    for rows in (["min", "max"], ["mean", "var"], ["std", "mean"]):
        with pytest.raises(edgemp.EdgempError, match="a row of means and then a row of scales"):
            edgemp.freeze(models.sequential(), frame, input_scaler=frame.agg(rows))
    with pytest.raises(edgemp.EdgempError, match="in the order"):
        edgemp.freeze(models.sequential(), input_scaler=frame.agg(["mean", "std"]), input_names=list("BACD"))
