"""What a checkpoint holds beside the weights, and what a factory leaves unset."""

import pickle
import runpy
from contextlib import nullcontext

import pandas as pd
import pytest
import torch
from sklearn.preprocessing import QuantileTransformer

import edgemp
from tests.importers import models
from tests.importers.models import ROWS, assert_same

LOW, HIGH = torch.arange(4.0), torch.arange(1.0, 5.0)
STATE = models.sequential().state_dict()


class Standardise:
    __slots__ = ("a", "b")

    def __init__(self):
        self.a, self.b = LOW.numpy(), HIGH.numpy()

    def __call__(self, x):
        return (x - self.a) / self.b


def frozen(checkpoint, folder):
    torch.save(checkpoint, folder / "last.pt")
    blank = models.sequential()
    blank[0].weight.data.zero_()
    return edgemp.freeze(blank, ROWS, weights=folder / "last.pt", trust_pickle=True)


@pytest.mark.parametrize(
    ("spare", "argument"),
    [
        ({"lb": LOW, "ub": HIGH}, "input_scaler"),
        ({"bounds": torch.stack([LOW, HIGH])}, "input_scaler"),
        ({"x_min": [0, 0, 0, 0], "x_max": [9, 255, 3, 3]}, "input_scaler"),
        ({"obs_history_mean": LOW, "obs_history_std": HIGH}, "input_scaler"),
        ({"xmean": 0.5, "xstd": 2.0}, "input_scaler"),
        ({"pre": Standardise()}, "input_scaler"),
        ({"pre": QuantileTransformer(n_quantiles=3).fit(ROWS)}, "input_scaler"),
        ({"stats": pd.DataFrame(ROWS).describe()}, "input_scaler"),
        ({"scaler": pickle.dumps(LOW)}, "input_scaler"),
        ({"scaler": {"weight": HIGH, "bias": LOW}}, "input_scaler"),
        ({"y_max": 25.0}, "output_scaler"),
        ({"action_scale": HIGH[:2], "action_bias": LOW[:2]}, "output_scaler"),
        ({"adam": {"state": {0: {"exp_avg": LOW, "exp_avg_sq": HIGH}}}}, None),
        (
            {"betas": (0.9, 0.99), "clip": (-1.0, 1.0), "hidden": [6, 6, 6, 6], "train_loss": LOW, "val_loss": HIGH},
            None,
        ),
    ],
)
def test_a_scaler_is_known_in_any_form(spare, argument, tmp_path):
    with pytest.raises(edgemp.EdgempError, match=f"does not apply.*{argument}") if argument else nullcontext():
        assert_same(frozen({"model": STATE} | spare, tmp_path), models.sequential())


def test_a_spare_key_does_not_hand_the_choice_to_an_older_copy(tmp_path):
    older = STATE | {"0.bias": STATE["0.bias"] + 1}
    with pytest.raises(edgemp.EdgempError, match="several sets"):
        frozen({"actor": STATE | {"log_std": LOW[:2]}, "old": older}, tmp_path)


def test_weights_may_be_arrays_of_parts_that_were_compiled(tmp_path):
    state = {name.replace(".", "._orig_mod."): tensor.numpy() for name, tensor in STATE.items()}
    assert_same(frozen(state, tmp_path), models.sequential())


@pytest.mark.parametrize(
    ("steps", "has_weights", "is_trained"),
    [
        ("load(); model.weight.data.zero_()", False, False),
        ("model.bias.data.zero_(); model.weight.data[:, :3] = 1", False, False),
        ("model.bias.data.zero_(); model.weight.data[:, :3] = 1; model.weight.data[:, 3] = 2", False, True),
        ("load(); model.to_empty(device='cpu')", False, False),
        ("model.to_empty(device='cpu'); load()", False, True),
        ("model.basis = torch.randn(4, 4)", True, False),
        ("model.basis = torch.randn(4, 4, generator=torch.Generator().manual_seed(1))", True, True),
        ("torch.manual_seed(0); model.basis = torch.randn(4, 4)", True, True),
        ("model.unused = torch.randn(4, 4)", True, True),
    ],
)
def test_a_factory_must_set_all_that_the_outputs_use(steps, has_weights, is_trained, tmp_path):
    torch.save({"weight": torch.ones(2, 4), "bias": torch.ones(2)}, weights := tmp_path / "last.pt")
    (tmp_path / "make.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    basis = torch.eye(4)\n"
        "    def forward(self, x): return super().forward(x @ self.basis)\n"
        "model = Net(4, 2)\n"
        f"def load(): model.load_state_dict(torch.load({str(weights)!r}))\n"
        f"{steps}\n"
    )
    with nullcontext() if is_trained else pytest.raises(edgemp.EdgempError, match="starting values"):
        edgemp.freeze(
            f"{tmp_path}/make.py:model", ROWS, weights=weights if has_weights else None, allow_deterministic=True
        )


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_factory_that_reads_a_checkpoint_must_apply_its_scaler(is_applied, tmp_path):
    torch.save({"model": STATE, "obs_var": HIGH}, tmp_path / "last.pt")
    (tmp_path / "make.py").write_text(
        "import torch\nfrom tests.importers import models\n"
        f"saved, model = torch.load({str(tmp_path / 'last.pt')!r}), models.sequential()\n"
        "model.load_state_dict(saved['model'])\n"
        f"if {is_applied}:\n"
        "    model.std = saved['obs_var'].sqrt()\n"
        "    model.register_forward_pre_hook(lambda self, given: given[0] / self.std)\n"
    )
    with nullcontext() if is_applied else pytest.raises(edgemp.EdgempError, match=r"obs_var.*input_scaler"):
        assert_same(edgemp.freeze(f"{tmp_path}/make.py:model", ROWS), runpy.run_path(tmp_path / "make.py")["model"])
