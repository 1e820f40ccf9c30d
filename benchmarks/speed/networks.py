"""The networks that are raced. Their speed does not depend on their weights, so they are not trained."""

import io
from itertools import pairwise

import torch
from torch import nn

import edgemp

SHAPES = [(13, 50, 1), (16, 64, 64, 4), (16, 128, 128, 6), (1, 256, 256, 256, 1), (48, 512, 256, 128, 12)]


class Contestant:
    """An MLP with dropout of 0.1 after each hidden layer."""

    def __init__(self, shape, activation=nn.ReLU):
        torch.manual_seed(0)
        layers = []
        for inputs, outputs in pairwise(shape):
            layers += [nn.Linear(inputs, outputs), activation(), nn.Dropout(0.1)]
        self.shape, self.name = shape, "-".join(map(str, shape))
        self.model = nn.Sequential(*layers[:-2]).eval()
        self.rows = torch.randn(1024, shape[0]).numpy()
        self.bundle = edgemp.freeze(self.model, self.rows, name="net")
        self.linears = self.model[::3]

    def onnx(self, batch=1):
        exported = io.BytesIO()
        torch.onnx.export(
            self.model.eval(), (torch.tensor(self.rows[:batch]),), exported, dynamo=False, input_names=["x"]
        )
        return exported.getvalue()
