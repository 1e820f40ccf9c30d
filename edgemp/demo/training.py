"""Train the demo's model. `python -m edgemp.demo.training` rewrites the ONNX export that ships beside this file."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

from edgemp.demo import SHIPPED_MODEL, pendulum
from edgemp.support.files import replacing

_WIDTH = 128
_DROPOUT_RATE = 0.1
_ROWS = 4_000
_BATCH = 128
_STEPS = 1_500
_LEARNING_RATE = 0.01


def train() -> nn.Module:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Threads only slow a model this small.
    inputs, targets = (torch.tensor(values, dtype=torch.float32) for values in pendulum.log(_ROWS, seed=0))
    layers = OrderedDict(
        fc1=nn.Linear(inputs.shape[1], _WIDTH),
        relu1=nn.ReLU(),
        drop1=nn.Dropout(_DROPOUT_RATE),
        fc2=nn.Linear(_WIDTH, _WIDTH),
        relu2=nn.ReLU(),
        drop2=nn.Dropout(_DROPOUT_RATE),
        head=nn.Linear(_WIDTH, targets.shape[1]),
    )
    model = nn.Sequential(layers)
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, total_steps=_STEPS)
    for batch in torch.randint(_ROWS, (_STEPS, _BATCH)):
        optimiser.zero_grad()
        torch.autograd.backward(nn.functional.mse_loss(model(inputs[batch]), targets[batch]))
        optimiser.step()
        schedule.step()
    return model


def export(model: nn.Module, path: Path) -> None:
    """The model stays in train mode, because an export in eval mode loses its dropout."""
    program = torch.onnx.export(model.train(), (torch.zeros(1, len(pendulum.INPUT_NAMES)),), dynamo=True)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # It holds the exporter's file paths.
    with replacing(path) as scratch:
        program.save(scratch, external_data=False)


if __name__ == "__main__":
    export(train(), SHIPPED_MODEL)
