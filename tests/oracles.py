"""Truths that owe nothing to edgemp's own mathematics: PyTorch's layers, every mask in turn, and quadrature."""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

from edgemp.graph import layers as graph

TORCH_ACTIVATIONS = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "clip": torch.clamp,
    "exp": torch.exp,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softsign": F.softsign,
    "silu": F.silu,
    "softplus": F.softplus,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "mish": F.mish,
    "sin": torch.sin,
    "cos": torch.cos,
    "abs": torch.abs,
    "square": torch.square,
}
_SPELLED_OUT = {
    "power": torch.pow,
    "greater": lambda a, b: (a > b).double(),
    "equal": lambda a, b: (a == b).double(),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}


def torch_operation(kind):
    return _SPELLED_OUT.get(kind) or getattr(torch, kind)


def double(values):
    return torch.tensor(np.asarray(values), dtype=torch.float64)


def pool_in_torch(node, maps):
    for axis, windows, gap in zip((1, 2), node.windows, node.dilation, strict=True):
        parts = [
            (maps.index_select(axis, start + gap * torch.arange(count)), divisor) for start, count, divisor in windows
        ]
        maps = torch.stack([part.amax(axis) if node.kind == "max" else part.sum(axis) / n for part, n in parts], axis)
    return maps


def drop_in_torch(node, values):
    masks = F.dropout(values.new_ones(*values.shape[:-1], node.masks), node.rate, training=True)
    return values * masks.tile(node.width // node.masks)


def run_in_torch(network, x, drop=drop_in_torch):
    values = {network.input: x}
    for node in network.nodes[1:]:
        x, *others = (values[source] for source in node.sources)
        match node:
            case graph.Dense():
                y = F.linear(x, double(node.weight), double(node.bias))
            case graph.Convolution():
                weight = double(node.weight).reshape(node.channels, *node.kernel, -1).movedim(-1, 1)
                maps = x.reshape(len(x), *node.size, -1).movedim(-1, 1)
                y = F.conv2d(maps, weight, double(node.bias), node.stride, 0, node.dilation, node.groups)
                y = y.movedim(1, -1).flatten(1)
            case graph.Pool():
                y = pool_in_torch(node, x.reshape(len(x), *node.size, -1)).flatten(1)
            case graph.Gather():
                y = F.pad(x, (0, 1), value=node.fill)[:, node.index()]
            case graph.Scale():
                y = x * double(node.scale) + double(node.shift)
            case graph.Dropout():
                y = drop(node, x)
            case graph.Activation():
                y = TORCH_ACTIVATIONS[node.kind](x, *node.parameters)
            case graph.Operation():
                y = torch_operation(node.kind)(*node.operands([x, *others], list(double(node.constants))))
            case graph.LayerNorm() if node.margin or node.floor or not node.centred:
                x = x - x.mean(-1, keepdim=True) if node.centred else x
                spread = (x.square().mean(-1, keepdim=True) + node.epsilon).sqrt() + node.margin
                y = x / spread.clamp(min=node.floor) * double(node.gain) + double(node.shift)
            case graph.LayerNorm():
                y = F.layer_norm(x, [node.width], double(node.gain), double(node.shift), node.epsilon)
            case graph.Add():
                y = x + others[0]
            case graph.Concat():
                y = torch.cat([x, *others], -1)
            case graph.Slice():
                y = x[..., node.start : node.stop]
            case graph.Softmax():
                y = x.log_softmax(-1) if node.log else x.softmax(-1)
            case _:
                raise NotImplementedError(node)
        values[node] = y
    return values[network.output]


def torch_moments(network, row, samples=20_000, input_covariance=None):
    """The mean and covariance under PyTorch's own dropout."""
    torch.manual_seed(0)
    x = np.tile(row, (samples, 1))
    if input_covariance is not None:
        x = np.random.default_rng(0).multivariate_normal(row, input_covariance, samples)
    outputs = run_in_torch(network, double(x)).numpy()
    return outputs.mean(0), np.atleast_2d(np.cov(outputs.T))


def exhaustive_moments(network, row):
    """The exact mean, covariance and expected Jacobian, from every mask."""
    sites = network.every(graph.Dropout)
    rates = np.concatenate([np.full(site.masks, site.rate) for site in sites])
    kept = np.array(list(product([0, 1], repeat=len(rates))))
    weights = np.where(kept, 1 - rates, rates).prod(1)
    masks = dict(zip(sites, double(kept / (1 - rates)).split([site.masks for site in sites], 1), strict=True))
    x = double(np.tile(row, (len(kept), 1))).requires_grad_()
    y = run_in_torch(network, x, lambda node, values: values * masks[node].tile(node.width // node.masks))
    jacobian = [torch.autograd.grad(double(weights) @ column, x, retain_graph=True)[0].sum(0) for column in y.T]
    y = y.detach().numpy()
    mean = weights @ y
    return mean, (y - mean).T * weights @ (y - mean), torch.stack(jacobian).numpy()


def normal_moments(function, mean, std):
    """A PyTorch function's mean, std and mean slope under normal inputs, by the trapezoid rule on a fine grid."""
    z = np.linspace(-12, 12, 9601)
    weights = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()
    values = function(double(mean[:, None] + std[:, None] * z)).numpy()
    deviations = values - (values @ weights)[:, None]
    return values @ weights, np.sqrt(deviations**2 @ weights), deviations @ (weights * z) / std
