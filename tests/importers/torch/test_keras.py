"""Keras models on the PyTorch back end, held to Keras's own outputs and to its own dropout."""

import os

import numpy as np
import pytest
import torch

import edgemp
from edgemp import reference
from edgemp.graph.layers import Dropout
from edgemp.methods import Method
from tests.importers.models import sites

os.environ["KERAS_BACKEND"] = "torch"
import keras
from keras import layers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

WINDOWS = np.random.default_rng(0).normal(size=(8, 12, 3)).astype(np.float32)


def sequential(*middle):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((12, 3)), *middle, layers.Flatten(), layers.Dense(2, name="head")])


def assert_same(bundle, model, inputs=WINDOWS, rows=WINDOWS):
    expected = model(inputs, training=False).detach()
    np.testing.assert_allclose(reference.plain(bundle.network, rows.reshape(8, -1)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("suffix", ["", ".keras", ".h5"])
def test_a_model_or_its_file_keeps_its_dropout(suffix, tmp_path):
    model = sequential(
        layers.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="relu"),
        layers.BatchNormalization(moving_mean_initializer="ones"),
        layers.SpatialDropout1D(0.1, name="channels"),
        layers.MaxPooling1D(5, 2, padding="same"),
        layers.SeparableConv1D(4, 2, strides=2, padding="same"),
        layers.Dropout(0.25, seed=1, name="units"),
        layers.AveragePooling1D(2, padding="same"),
    )
    if suffix:
        model.save(tmp_path / f"model{suffix}")
    before = model.get_weights()
    bundle = edgemp.freeze(tmp_path / f"model{suffix}" if suffix else model, WINDOWS.reshape(8, -1))
    assert_same(bundle, model)
    assert [(site.rate, site.channels) for site in bundle.network.every(Dropout)] == [(0.1, 4), (0.25, None)]
    assert "units" in sites(bundle)
    np.testing.assert_equal(model.get_weights(), before)


def test_a_dropout_that_the_model_always_turns_off_is_no_site():
    class WithFrozenBase(keras.Model):
        def __init__(self):
            super().__init__()
            self.base = keras.Sequential([layers.Dense(4), layers.Dropout(0.5), layers.Flatten()])
            self.passed, self.converted, self.head = layers.Dropout(0.25), layers.Dropout(0.125), layers.Dense(2)

        def call(self, x, training=False):
            x = self.passed(self.base(x, training=False), training=training)
            return self.converted(self.head(x), training=bool(training))

    model = WithFrozenBase()
    model(WINDOWS)
    assert [site.rate for site in edgemp.freeze(model, WINDOWS).network.every(Dropout)] == [0.25, 0.125]


def test_the_variance_is_that_of_keras_in_training():
    model = sequential(layers.Conv1D(6, 3), layers.SpatialDropout1D(0.2), layers.Conv1D(3, 3), layers.Dropout(0.1))
    expected = model(np.repeat(WINDOWS[:1], 8000, 0), training=True).detach().std(0)
    variance = edgemp.compile(edgemp.freeze(model, WINDOWS))(WINDOWS[0].ravel())[1]
    np.testing.assert_allclose(variance**0.5, expected, rtol=0.04)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.LSTM(5, return_sequences=True, bias_initializer="normal"),
        lambda: layers.Bidirectional(layers.GRU(5, bias_initializer="normal")),
        lambda: layers.GRU(5, use_bias=False, go_backwards=True, return_sequences=True),
        lambda: layers.LSTM(5, activation="relu", recurrent_activation="hard_sigmoid"),
        lambda: layers.GRU(5, reset_after=False, bias_initializer="normal"),
        lambda: layers.RNN(layers.SimpleRNNCell(5, bias_initializer="normal")),
    ],
)
def test_a_recurrent_layer_behind_a_convolution_is_one_loop(layer):
    model = sequential(layers.Conv1D(4, 3, activation="relu"), layer(), layers.Dropout(0.1))
    bundle = edgemp.freeze(model, WINDOWS)
    assert_same(bundle, model)
    assert len(bundle.network.nodes) < 15


def test_a_recurrent_layers_own_dropout_holds_over_the_window():
    model = sequential(layers.Dense(16), layers.LSTM(5, dropout=0.1))
    expected = model(np.repeat(WINDOWS[:1], 4000, 0), training=True).detach().std(0)
    variance = reference.expected(edgemp.freeze(model, WINDOWS), WINDOWS[:1].reshape(1, -1), Method()).variance
    np.testing.assert_allclose(variance[0] ** 0.5, expected, rtol=0.08)


class LowPass(layers.Layer):
    def build(self, shape):
        self.value = self.add_weight(shape=(1, 1, 3), initializer="ones", trainable=False)

    def call(self, x):
        self.value.assign(0.5 * self.value + x[:1])
        return x + self.value


@pytest.mark.parametrize("layer", [LowPass, lambda: layers.LSTM(5, stateful=True)])
def test_a_layer_that_keeps_a_state(layer):
    model, run = keras.Sequential([keras.Input(batch_shape=(1, 1, 3)), layer(), layers.Dropout(0.1)]), WINDOWS[0]
    actual = reference.plain(edgemp.freeze(model, WINDOWS[1]).network, run)
    np.testing.assert_allclose(actual, [model(row[None, None]).detach().ravel() for row in run], atol=1e-5)


def test_a_state_that_is_passed_in_and_returned():
    x, h, layer = keras.Input((1, 3)), keras.Input((5,)), layers.GRU(5, return_sequences=True, return_state=True)
    y, last = layer(x, initial_state=h)
    bundle = edgemp.freeze(keras.Model([x, h], [layers.Dropout(0.1)(y), last]), WINDOWS[1])
    np.testing.assert_allclose(
        reference.plain(bundle.network, WINDOWS[0]), layer(WINDOWS[:1])[0][0].detach(), atol=1e-5
    )


@pytest.mark.parametrize("layer", [lambda: layers.Conv1D(2, 3), lambda: layers.GRU(2)])
def test_windows_with_their_axes_swapped_are_refused(layer):
    with pytest.raises(edgemp.EdgempError, match=r"shape \(3, 12\), but the model takes \(12, 3\)"):
        edgemp.freeze(sequential(layer()), WINDOWS.transpose(0, 2, 1))


def test_a_layer_that_takes_each_row_as_one_step_has_no_state():
    model, rows = keras.Sequential([keras.Input((3,)), layers.Reshape((1, 3)), layers.GRU(2)]), WINDOWS[:, 0]
    assert_same(edgemp.freeze(model, rows, allow_deterministic=True), model, rows, rows)


def test_augmentation_is_left_out():
    augment = layers.Reshape((12, 3, 1)), layers.RandomFlip(), layers.RandomRotation(0.2)
    model = sequential(*augment, layers.Conv2D(2, 2), layers.Dropout(0.1))
    assert_same(edgemp.freeze(model, WINDOWS), model)


class OwnDropout(layers.Layer):
    def call(self, x, training=False):
        return keras.random.dropout(x, 0.25) if training else x


def test_dropout_in_a_layer_of_ones_own_is_found():
    model = sequential(layers.Dense(4), layers.GlobalMaxPooling1D(), OwnDropout())
    bundle = edgemp.freeze(model, WINDOWS)
    assert list(sites(bundle).values()) == [0.25]
    assert_same(bundle, model)


@pytest.mark.filterwarnings("ignore:Declared dropout")
def test_named_inputs_and_layers():
    first, second = keras.Input((12, 3), name="a"), keras.Input((2,), name="b")
    joined = layers.Concatenate()([layers.GlobalAveragePooling1D()(first), second])
    model = keras.Model({"a": first, "b": second}, layers.Dense(2, name="head")(joined))
    inputs = {"a": WINDOWS, "b": WINDOWS[:, 0, :2]}
    bundle = edgemp.freeze(model, inputs, dropout={"before:head": 0.5})
    assert_same(bundle, model, inputs, np.c_[WINDOWS.reshape(8, -1), inputs["b"]])
    assert sites(bundle) == {"before:head": 0.5}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: layers.GaussianDropout(0.1), "GaussianDropout.*other mathematics"),
        (lambda: layers.GRU(2, recurrent_dropout=0.1), "^Cannot freeze.*GRU.*holds masks"),
        (lambda: layers.Conv1DTranspose(2, 3), "transposed convolutions"),
    ],
)
def test_layers_that_are_refused(layer, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.freeze(sequential(layer()), WINDOWS)


def test_a_file_with_code_in_it_is_not_run(tmp_path):
    sequential(layers.Lambda(lambda x: torch.relu(x), output_shape=(12, 3))).save(tmp_path / "model.h5")
    with pytest.raises(edgemp.EdgempError, match="safe mode"):
        edgemp.freeze(tmp_path / "model.h5")
