import re

import numpy as np
import pytest
import torch
from torch import nn

from tests import toolchains
from tests.snippets import ROOT, run_shell, snippets

SET_UP_LINE = re.compile(r"^(make|pip|git clone) .*$", re.MULTILINE)


def write_the_readers_files():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
    training = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    torch.onnx.export(model, (torch.zeros(1, 4),), "policy.onnx", dynamo=False, **training)
    np.savetxt("log.csv", np.random.default_rng(0).normal(size=(256, 4)), delimiter=",")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # PyTorch's older exporter
def test_every_snippet_runs_in_order(tmp_path, monkeypatch):
    toolchains.require("cc", "arm-none-eabi-gcc", "qemu-system-arm")
    monkeypatch.chdir(tmp_path)
    write_the_readers_files()
    found = snippets(ROOT / "README.md")
    assert {language for language, _ in found} == {"python", "sh"}
    variables = {"__name__": "__main__"}
    for language, code in found:
        if language == "python":
            exec(code, variables)
        else:
            run_shell(SET_UP_LINE.sub("", code), tmp_path)
    assert variables["status"] == 0 and (variables["variance"] > 0).all()
