"""Small PyTorch models, and the oracles that judge what is frozen from them."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from edgemp.graph.layers import Activation, Dropout
from edgemp.reference import sampling

WIDTH = 4
ROWS = np.random.default_rng(0).normal(size=(40, WIDTH)).astype(np.float32)


class Model(nn.Module):
    """`forward(self, x)` as a function, with the parts that it names."""

    def __init__(self, forward, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.fc1, self.fc2, self.drop = nn.Linear(WIDTH, 6), nn.Linear(6, 3), nn.Dropout(0.25)
        self.function = forward
        for name, part in parts.items():
            if isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)

    def mlp(self, x):
        return self.fc2(self.drop(self.fc1(x).tanh()))


def around(layer):
    """A model with this layer, or function, between its dropout and its last dense layer."""
    return Model(lambda m, x: m.fc2(m.layer(3 * m.drop(m.fc1(x)))), layer=layer)


def trained_batch_norm(width, **options):
    generator = torch.Generator().manual_seed(1)
    layer = nn.BatchNorm1d(width, **options)
    for name, tensor in layer.state_dict().items():
        if name != "num_batches_tracked":
            tensor.uniform_(0.5, 2, generator=generator)
    return layer


def sequential():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Linear(WIDTH, 6), trained_batch_norm(6), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(0.1), nn.Linear(6, 2)),
    )


def loaded():
    """A factory that sets its own weights."""
    model = sequential()
    model.load_state_dict({name: torch.tensor(value.tolist()) for name, value in model.state_dict().items()})
    return model


def _keep(values, rate):
    """A fixed mask that drops every third unit, with dropout's rescaling."""
    return (np.arange(values.shape[-1]) % 3 != 0) / (1 - rate)


class _FixedMasks(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.dropout:
            return args[0] * torch.tensor(_keep(args[0], kwargs["p"]), dtype=args[0].dtype) if kwargs["p"] else args[0]
        return function(*args, **(kwargs or {}))


def masked_model(model, *arguments):
    """PyTorch's outputs under fixed masks, which show each site's place and rate as well as the arithmetic."""
    with torch.no_grad(), _FixedMasks():
        result = model.eval()(*map(torch.tensor, arguments))
    parts = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
    return np.concatenate([part.reshape(len(arguments[0]), -1) for part in parts], axis=1)


def masked_bundle(bundle, rows=ROWS):
    return sampling.run(bundle.network, rows, lambda site, values: values * _keep(values, site.rate))


def assert_same(bundle, model, rows=ROWS):
    np.testing.assert_allclose(masked_bundle(bundle, rows), masked_model(model, rows), rtol=1e-4, atol=2e-5)


def sites(bundle):
    return {site.name: site.rate for site in bundle.network.every(Dropout)}


def layers(bundle):
    return [node.kind if isinstance(node, Activation) else type(node).__name__ for node in bundle.network.nodes[1:]]


def _tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def _layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-3)


def _tensorflow_layer_norm(x):
    mean = x.mean(-1, keepdim=True)
    factor = torch.rsqrt(((x - mean) * (x - mean)).mean(-1, keepdim=True) + 1e-3) * torch.arange(1.0, 7.0)
    return x * factor + (0.5 - mean * factor)


def _norm_with_a_margin(x):
    variance, mean = torch.var_mean(x, -1, keepdim=True)
    return (x - mean) / (variance.sqrt() + 0.1)


# A layer, and what it must become.
ACTIVATIONS = {
    "relu": (nn.ReLU(inplace=True), "relu"),
    "leaky_relu": (nn.LeakyReLU(0.2), "leaky_relu"),
    "prelu": (nn.PReLU(), "leaky_relu"),
    "elu": (nn.ELU(0.7), "elu"),
    "selu": (nn.SELU(), "elu"),
    "celu": (nn.CELU(2.0), "elu"),
    "tanh": (nn.Tanh(), "tanh"),
    "sigmoid": (nn.Sigmoid(), "sigmoid"),
    "silu": (nn.SiLU(), "silu"),
    "gelu": (nn.GELU(), "gelu"),
    "gelu_tanh": (nn.GELU("tanh"), "gelu_tanh"),
    "softplus": (nn.Softplus(), "softplus"),
    "softplus_beta": (nn.Softplus(beta=3), "softplus"),
    "log_sigmoid": (nn.LogSigmoid(), "softplus"),
    "softsign": (nn.Softsign(), "softsign"),
    "exp": (torch.exp, "exp"),
    "hardtanh": (nn.Hardtanh(-0.5, 2), "clip"),
    "relu6": (nn.ReLU6(), "clip"),
    "hardsigmoid": (nn.Hardsigmoid(), "clip"),
    "clamp_below": (lambda x: x.clamp(min=-0.1), "clip"),
    "clamp_to_limits": (lambda x: torch.max(torch.min(x, torch.arange(6.0)), -torch.ones(6)), "clip"),
    "spelled_silu": (lambda x: torch.sigmoid(x) * x, "silu"),
    "quick_gelu": (lambda x: x * torch.sigmoid(1.702 * x), "silu"),
    "spelled_gelu": (lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)), "gelu"),
    "spelled_gelu_tanh": (_tanh_gelu, "gelu_tanh"),
    "spelled_softplus": (lambda x: torch.log(1 + torch.exp(x)), "softplus"),
    "layer_norm": (nn.LayerNorm(6, eps=0.1), "LayerNorm"),
    "spelled_layer_norm": (_layer_norm, "LayerNorm"),
    "tensorflow_layer_norm": (_tensorflow_layer_norm, "LayerNorm"),
    "mish": (nn.Mish(), "mish"),
    "spelled_mish": (lambda x: x * F.softplus(x).tanh(), "mish"),
    "spelled_leaky_relu": (lambda x: torch.max(x, 0.1 * x), "leaky_relu"),
    "spelled_relu": (lambda x: x * (x > 0), "relu"),
    "spelled_rms_norm": (lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1), "LayerNorm"),
    "normalize": (lambda x: F.normalize(x, dim=-1), "LayerNorm"),
    "norm_with_a_margin": (_norm_with_a_margin, "LayerNorm"),
    "batch_norm": (trained_batch_norm(6, eps=0.1), "Scale"),
}


def _two_heads(m, x):
    mean, log_std = m.drop(m.fc1(x)).chunk(2, dim=-1)
    return mean, log_std.clamp(-1.0, 0.5).exp()


def _duelling(m, x):
    hidden = m.drop(m.fc1(x))
    advantage = m.fc2(hidden)
    return hidden[:, :1] + advantage - advantage.mean(1, keepdim=True)


def _shared_dropout(m, x):
    return m.drop(m.fc2(m.drop(m.fc1(x)).relu()))


# Models that every exporter can carry.
STRUCTURES = {
    "batch_norm": sequential,
    "residual": lambda: Model(lambda m, x: m.fc2(m.fc1(x) + m.drop(m.fc1(x).relu()))),
    "skip_to_output": lambda: Model(lambda m, x: x[:, :3] + 0.1 * m.mlp(x)),
    "concat": lambda: Model(lambda m, x: m.fc2(m.drop(torch.cat([x, m.fc1(x)[:, 2:4]], 1)))),
    "two_heads": lambda: Model(_two_heads),
    "columns": lambda: Model(lambda m, x: m.mlp(torch.stack([x[:, 3], x[:, 0] * 2, x[:, 1].tanh(), x[:, 2]], 1))),
    "gather": lambda: Model(lambda m, x: m.mlp(x[:, [2, 0, 0, 1]])),
    "view": lambda: Model(
        lambda m, x: m.mlp(x.view(-1, 2, 2).transpose(1, 2).reshape(x.size(0), -1))[:, :1].squeeze(-1)
    ),
    "normaliser": lambda: Model(
        lambda m, x: -m.mlp((x - m.mean) / (m.var.sqrt() + 1e-2)), mean=torch.arange(4.0), var=torch.full((4,), 3.0)
    ),
    "matmul": lambda: Model(lambda m, x: m.drop(x @ m.fc1.weight.T + m.fc1.bias) @ m.fc2.weight[0]),
    "no_bias": lambda: Model(lambda m, x: m.drop(F.linear(x, m.fc1.weight))),
    "ones_column": lambda: Model(lambda m, x: m.fc2(m.drop(torch.cat([x, torch.ones_like(x[:, :2])], 1)))),
    "duelling": lambda: Model(_duelling),
    "shared_dropout": lambda: Model(_shared_dropout),
    "softmax": lambda: Model(lambda m, x: m.mlp(x).softmax(-1)),
    "softmax_and_value": lambda: Model(lambda m, x: (m.mlp(x).log_softmax(1), m.drop(x).sum(1))),
}
