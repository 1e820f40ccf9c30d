"""Recurrent PyTorch models, and the same networks built straight from edgemp's cells."""

import numpy as np
import torch
from torch import nn

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.graph import cells
from edgemp.graph.layers import Activation, Dense, Dropout, Input, Recurrence, State
from edgemp.graph.network import Network

INPUTS = 3


class Observer(nn.Module):
    """It takes whole runs, and answers at every step."""

    def __init__(self, cell=nn.GRU, hidden=10, layers=1, ahead=0.0, between=0.0, head=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(INPUTS, 12), nn.ReLU(), nn.Dropout(ahead))
        self.rnn = cell(12, hidden, layers, dropout=between, batch_first=True)
        self.head = nn.Sequential(nn.Linear(hidden, 16), nn.Tanh(), nn.Dropout(head), nn.Linear(16, 2))
        for name, parameter in self.rnn.named_parameters():
            parameter.data *= 2 if "weight" in name else 1

    def forward(self, x):
        return self.head(self.rnn(self.encoder(x))[0])


def drifting_run(steps, seed=0):
    rng = np.random.default_rng(seed)
    phases = np.arange(steps)[:, None] * rng.uniform(0.05, 0.3, INPUTS) + rng.uniform(0, 6, INPUTS)
    return (np.sin(phases) + 0.3 * rng.normal(size=phases.shape)).astype(np.float32)


def monte_carlo(model, run, sensor_std=0.0, samples=4000):
    """PyTorch's own mean and variance at each step."""
    torch.manual_seed(1)
    with torch.no_grad():
        variance, mean = torch.var_mean(
            model.train()(torch.tensor(run) + sensor_std * torch.randn(samples, *run.shape)), 0
        )
    return mean.numpy(), variance.numpy()


def dense(layer, x):
    return Dense(sources=(x,), weight=layer.weight, bias=layer.bias)


def dropped(x, rate):
    return Dropout(sources=(x,), rate=rate) if rate else x


def recurrent_layer(rnn, layer, x, updates):
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    weights = cells.CellWeights("rnn", *(getattr(rnn, f"{name}_l{layer}").detach().numpy() for name in names))
    h, c = State(size=rnn.hidden_size), State(size=rnn.hidden_size)
    if isinstance(rnn, nn.LSTM):
        updates[h], updates[c] = cells.lstm(weights, x, h, c)
    else:
        updates[h] = (cells.gru if isinstance(rnn, nn.GRU) else cells.rnn)(weights, x, h)
    return updates[h]


def with_head(model, x):
    hidden = Activation(sources=(dense(model.head[0], x),), kind="tanh")
    return dense(model.head[3], dropped(hidden, model.head[2].p))


def encoded(model, x):
    return Activation(sources=(dense(model.encoder[0], x),), kind="relu")


def stateful(model, sensor_std=0.0):
    x, updates = dropped(encoded(model, Input(size=INPUTS)), model.encoder[2].p), {}
    for layer in range(model.rnn.num_layers):
        x = recurrent_layer(model.rnn, layer, dropped(x, model.rnn.dropout if layer else 0), updates)
    network, run = Network(with_head(model, x), updates), drifting_run(12)
    return Bundle("net", network, run, reference.plain(network, run), input_variance=np.full(INPUTS, sensor_std**2))


def windowed(model, length, reverse=False):
    """The model's last answer to a window, as a bundle with no state."""
    x, layers = Input(size=length * INPUTS), model.rnn.num_layers
    for layer in range(layers):
        updates = {}
        step = Input(size=model.rnn.hidden_size) if layer else encoded(model, Input(size=INPUTS))
        cell = Network(recurrent_layer(model.rnn, layer, step, updates), updates)
        x = dropped(x, model.rnn.dropout if layer else 0)
        x = Recurrence(sources=(x,), cell=cell, reverse=reverse, every_step=layer < layers - 1)
    network, rows = Network(with_head(model, x)), np.array([drifting_run(length, seed).ravel() for seed in range(6)])
    return Bundle("net", network, rows, reference.plain(network, rows))
