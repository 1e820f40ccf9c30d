import pytest

from edgemp.graph.layers import Add, Concat, Input, Slice
from edgemp.graph.network import Network
from edgemp.graph.saturation import saturating_outputs
from tests.networks import Layers, activation, dropout

LAYERS, X = Layers(), Input(size=2)
NOISY = LAYERS.dense(dropout(activation(LAYERS.dense(X, 8))), 2)
CLAMPED, SQUASHED = activation(NOISY, "clip"), activation(NOISY, "tanh")


@pytest.mark.parametrize(
    ("output", "kinds"),
    [
        (NOISY, {}),
        (LAYERS.dense(CLAMPED, 2), {}),
        (LAYERS.scale(SQUASHED), {0: "tanh", 1: "tanh"}),
        (activation(activation(CLAMPED, "exp"), "tanh"), {0: "clip", 1: "clip"}),
        (Slice(sources=(Concat(sources=(NOISY, CLAMPED, X)),), start=1, stop=5), {1: "clip", 2: "clip"}),
        (Add(sources=(X, CLAMPED)), {0: "clip", 1: "clip"}),
        (Add(sources=(NOISY, CLAMPED)), {}),
        (dropout(CLAMPED), {}),
        (dropout(activation(NOISY)), {0: "relu", 1: "relu"}),
        (activation(X), {0: "relu", 1: "relu"}),
    ],
)
def test_an_output_saturates_if_all_its_noise_passes_one_flat_function(output, kinds):
    found = saturating_outputs(Network(output))
    assert {output: each.activation.kind for output, each in found.items()} == kinds
