"""TorchScript, exported programs, factories and checkpoints."""

import argparse
import pickle
import runpy
import zipfile
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.preprocessing import StandardScaler
from torch import nn

import edgemp
from edgemp.importers.torch import internals
from tests.importers import models
from tests.importers.models import ROWS, assert_same, sites

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

FACTORY = "tests.importers.models:sequential"
EXAMPLE = torch.tensor(ROWS[:7])
ANY_BATCH = ({0: torch.export.Dim("batch")},)

SAVERS = {
    "scripted": lambda model, path: torch.jit.script(model).save(path),
    "traced": lambda model, path: torch.jit.trace(model.eval(), EXAMPLE).save(path),
    "exported": lambda model, path: torch.export.save(torch.export.export(model.eval(), (EXAMPLE,)), path),
    "exported_in_train_mode": lambda model, path: torch.export.save(
        torch.export.export(model.train(), (EXAMPLE,), dynamic_shapes=ANY_BATCH), path
    ),
    "pickled": torch.save,
    "pickled_in_a_dict": lambda model, path: torch.save({"epoch": 3, "model": model, "loss": nn.MSELoss()}, path),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_saved_model_keeps_its_rates_and_gives_its_width(saver, tmp_path):
    path = tmp_path / ("walker.pt2" if "exported" in saver else "walker.pt")
    SAVERS[saver](models.sequential(), path)
    bundle = edgemp.freeze(path)
    assert bundle.made_up_rows
    assert (bundle.name, list(sites(bundle).values())) == ("walker", [0.2, 0.1])
    assert_same(bundle, models.sequential())


@pytest.mark.parametrize("name", ["view", "two_heads", "normaliser", "shared_dropout"])
def test_structure_survives_tracing_and_export(name):
    model = models.STRUCTURES[name]().eval()
    assert_same(edgemp.freeze(torch.jit.trace(model, EXAMPLE), ROWS), model)
    assert_same(edgemp.freeze(torch.export.export(model, (EXAMPLE,)), ROWS), model)


def reloaded_trace(model, path):
    torch.jit.trace(model, EXAMPLE, check_trace=False).save(path)
    return path


def test_a_trace_that_moved_dropout_onto_a_skip_is_refused(tmp_path):
    model = models.Model(lambda m, x: x + m.block(x), block=nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 4)))
    with pytest.raises(edgemp.EdgempError, match=r"block.*tracing in eval mode"):
        edgemp.freeze(reloaded_trace(model.eval(), tmp_path / "off.pt"), ROWS)
    assert_same(edgemp.freeze(reloaded_trace(model.train(), tmp_path / "on.pt"), ROWS), model)


def test_a_trace_that_may_have_moved_dropout_is_refused(tmp_path):
    model = models.Model(lambda m, x: m.fc1(m.drop(x))[:, :4] + x)
    with pytest.raises(edgemp.EdgempError, match="traced in eval mode"):
        edgemp.freeze(reloaded_trace(model.eval(), tmp_path / "model.pt"), ROWS)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_traced_trunk_may_end_in_dropout(tmp_path):
    trunk = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Dropout(0.1))
    model = models.Model(
        lambda m, x: (m.fc2(hidden := m.trunk(x)), m.value(hidden)), trunk=trunk, value=nn.Linear(6, 1)
    )
    assert_same(edgemp.freeze(reloaded_trace(model.eval(), tmp_path / "model.pt"), ROWS), model)


class Critic(models.Model):
    def forward(self, state, more):
        return self.mlp(torch.cat([state, more["action"]], 1))


def test_an_exported_program_holds_inputs_to_its_own_order():
    state, action = ROWS[:, :3], ROWS[:, 3:]
    program = torch.export.export(Critic(None), (torch.tensor(state), {"action": torch.tensor(action)}))
    assert_same(edgemp.freeze(program, {"state": state, "action": action}), models.Model(models.Model.mlp))
    with pytest.raises(edgemp.EdgempError, match=r"keys \['state', 'action'\]"):
        edgemp.freeze(program, {"action": action, "state": state})
    with pytest.raises(edgemp.EdgempError, match=r"parts of \[1, 3\] values, but the model takes \[3, 1\]"):
        edgemp.freeze(program, (action, state))


def test_a_file_of_histories_keeps_its_shape(tmp_path):
    model = models.Model(lambda m, x: m.mlp(torch.cat([x[:, 0, :], x[:, 1, :]], 1)))
    np.save(tmp_path / "x.npy", ROWS.reshape(-1, 2, 2))
    assert_same(edgemp.freeze(model, tmp_path / "x.npy"), models.Model(models.Model.mlp))


def test_the_module_of_an_exported_program():
    program = torch.export.export(models.sequential().eval(), (EXAMPLE,), dynamic_shapes=ANY_BATCH)
    assert_same(edgemp.freeze(program.module(), ROWS), models.sequential())


@pytest.mark.parametrize(
    "strip",
    [
        lambda model: torch.jit.freeze(torch.jit.script(model)),
        lambda model: torch.export.export(model, (EXAMPLE,)).run_decompositions(),
    ],
)
def test_dropout_that_was_optimised_away_is_missed_aloud(strip):
    with pytest.raises(edgemp.EdgempError, match="No dropout"):
        edgemp.freeze(strip(models.sequential().eval()), ROWS)


def trained():
    model = models.sequential()
    model[4].weight.data *= -2
    return model


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


CHECKPOINTS = {
    "state_dict": lambda model: model.state_dict(),
    "training": lambda model: {
        "epoch": 9,
        "optimizer": torch.optim.Adam(model.parameters()).state_dict(),
        "model_state_dict": model.state_dict(),
    },
    "data_parallel": lambda model: prefixed("module.", model),
    "actor_and_critic": lambda model: {"state_dict": prefixed("actor.", model) | prefixed("critic.", nn.Linear(2, 2))},
    "whole_model": lambda model: model,
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_factory_takes_its_weights_from_a_checkpoint(kind, tmp_path):
    torch.save(CHECKPOINTS[kind](trained()), tmp_path / "weights.pth")
    assert_same(edgemp.freeze(FACTORY, ROWS, weights=tmp_path / "weights.pth"), trained())


def test_a_numpy_scalar_needs_no_trust(tmp_path):
    torch.save({"best": np.float32(0.1), "step": np.int64(3), "model": trained().state_dict()}, tmp_path / "last.pt")
    assert_same(edgemp.freeze(FACTORY, ROWS, weights=tmp_path / "last.pt"), trained())


def test_a_spare_key_is_left_out_aloud_and_a_spare_layer_only_on_request(tmp_path):
    path = tmp_path / "last.pt"
    torch.save(prefixed("actor.", trained()) | {"actor.log_std": torch.zeros(2)}, path)
    with pytest.warns(UserWarning, match=r"'log_std'.*leaves out"):
        assert_same(edgemp.freeze(FACTORY, ROWS, weights=path), trained())
    torch.save(prefixed("actor.", trained()) | {"actor.value.weight": torch.zeros(2)}, path)
    with pytest.raises(edgemp.EdgempError, match=r"may lack a layer.*'value.weight'.*last.pt:actor"):
        edgemp.freeze(FACTORY, ROWS, weights=path)
    with pytest.warns(UserWarning, match=r"'value.weight'.*leaves out"):
        assert_same(edgemp.freeze(FACTORY, ROWS, weights=f"{path}:actor"), trained())
    torch.save(prefixed("actor.", trained().append(nn.Linear(2, 2))), path)
    with pytest.raises(edgemp.EdgempError, match=r"lacks the layers for '8.bias'"):
        edgemp.freeze(FACTORY, ROWS, weights=f"{path}:actor")


MEAN, STD = torch.arange(4.0), torch.arange(1.0, 5.0)


@pytest.mark.parametrize(
    ("spare", "argument"),
    [
        ({"obs_norm_state_dict": {"_mean": MEAN[None], "_var": STD[None]}}, "input_scaler"),
        ({"actor_obs_normalizer._mean": MEAN, "actor_obs_normalizer._std": STD}, "input_scaler"),
        ({"running_mean_std.running_mean": MEAN, "running_mean_std.running_var": STD}, "input_scaler"),
        ({"actor.obs_rms.mean": MEAN, "actor.obs_rms.std": STD}, "input_scaler"),
        ({"stats": {"mu": MEAN.tolist(), "sigma": STD.tolist()}}, "input_scaler"),
        ({"mean": 0.13, "std": 0.3}, "input_scaler"),
        ({"preprocessing": StandardScaler().fit(ROWS)}, "input_scaler"),
        ({"scaler": (MEAN, STD)}, "input_scaler"),
        ({"yMean": MEAN[:2], "yStd": STD[:2]}, "output_scaler"),
        ({"std": STD[:2], "mean_reward": 3.0, "std_reward": 1.0, "max_lr": 0.1, "min_delta": 0.1}, None),
        ({"scaler": {"scale": 65536.0, "growth_factor": 2.0}}, None),
        ({"critic_obs_normalizer._mean": MEAN, "value_mean_std.running_mean": MEAN[:1]}, None),
        ({"q1": nn.Sequential(nn.LayerNorm(3), nn.Tanh(), nn.BatchNorm1d(3)).state_dict()}, None),
    ],
)
@pytest.mark.filterwarnings("ignore:The checkpoint also holds")
def test_a_normaliser_anywhere_in_a_checkpoint_must_be_given(spare, argument, tmp_path):
    torch.save(prefixed("actor.", trained()) | spare, tmp_path / "last.pt")
    freeze = partial(edgemp.freeze, FACTORY, ROWS, weights=f"{tmp_path}/last.pt:actor", trust_pickle=True)
    if argument:
        with pytest.raises(edgemp.EdgempError, match=f"does not apply.*{argument}"):
            freeze()
    assert_same(freeze(**{argument or "input_scaler": (0, 1) if argument else None}), trained())


@pytest.mark.parametrize(
    ("steps", "is_trained"),
    [
        ("pass", False),
        ("torch.manual_seed(3); nn.init.orthogonal_(model.actor.weight); model.actor.bias.data.zero_()", False),
        ("model.critic.load_state_dict(SAVED)", False),
        ("model.actor.load_state_dict(SAVED)", True),
        ("model.actor.load_state_dict(SAVED, assign=True)", True),
        (
            "sgd = torch.optim.SGD(model.parameters()); model(torch.ones(4)).backward(); sgd.step(); sgd.zero_grad()",
            True,
        ),
    ],
)
def test_a_factory_must_not_leave_the_weights_that_it_uses_random(steps, is_trained, tmp_path):
    (tmp_path / "make.py").write_text(
        "import torch\nfrom torch import nn\n"
        "SAVED = {'weight': torch.ones(1, 4), 'bias': torch.ones(1)}\n"
        "class Policy(nn.ModuleDict):\n"
        "    def forward(self, x): return self.actor(x)\n"
        "def build():\n"
        "    model = Policy({'actor': nn.Linear(4, 1), 'critic': nn.Linear(4, 1)})\n"
        f"    {steps}\n"
        "    return model\n"
    )
    with nullcontext() if is_trained else pytest.raises(edgemp.EdgempError, match=r"random.*--weights"):
        assert edgemp.freeze(f"{tmp_path}/make.py:build", ROWS, allow_deterministic=True).outputs == 1


def test_a_prefix_chooses_among_networks(tmp_path):
    path = tmp_path / "last.pt"
    torch.save({"online": models.sequential(), "target": trained()}, path)
    assert_same(edgemp.freeze(FACTORY, ROWS, weights=f"{path}:target"), trained())
    bundle = edgemp.freeze(f"{path}:target")
    assert bundle.name == "last"
    assert_same(bundle, trained())
    for arguments in ({"model": path}, {"model": f"{path}:actor"}, {"model": FACTORY, "weights": f"{path}:actor"}):
        with pytest.raises(edgemp.EdgempError, match=r"\['online', 'target'\]"):
            edgemp.freeze(**arguments)


def test_a_program_from_another_pytorch_names_both_versions(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr("model/archive_format", "pt2")
        archive.writestr("model/models/model.json", '{"torch_version": "9.1.0+cu200"}')
    with pytest.raises(edgemp.EdgempError, match=rf"PyTorch 9\.1\.0, and this PyTorch, {torch.__version__[:4]}"):
        edgemp.freeze(tmp_path / "model.pt2")


def test_a_pytorch_without_its_private_parts_is_named(monkeypatch):
    monkeypatch.delattr("torch.utils._pytree.tree_map_only")
    with pytest.raises(edgemp.EdgempError, match=r"PyTorch 2.* lacks a part.*tree_map_only"):
        runpy.run_path(internals.__file__)


def test_half_precision_safetensors_load_into_a_copy_of_the_model(tmp_path):
    save_file(trained().half().state_dict(), tmp_path / "weights.safetensors")
    model = models.sequential()
    assert_same(edgemp.freeze(model, ROWS, weights=tmp_path / "weights.safetensors"), trained().half().float())
    assert torch.equal(model[4].weight, models.sequential()[4].weight)


def test_a_factory_file_may_import_its_neighbours_and_repeats(tmp_path):
    (tmp_path / "walker_sizes.py").write_text("INPUTS = 4")
    (tmp_path / "walker.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        from walker_sizes import INPUTS\n"
        "        super().__init__()\n"
        "        self.fc = nn.Linear(INPUTS, 2)\n"
        "    def forward(self, x):\n"
        "        return nn.functional.dropout(self.fc(x), 0.3, self.training)\n"
        "if __name__ == '__main__':\n"
        "    raise SystemExit('training')\n"
    )
    torch.save({"fc.weight": torch.ones(2, 4), "fc.bias": torch.ones(2)}, tmp_path / "last.pt")
    first, second = (edgemp.freeze(f"{tmp_path}/walker.py:Net", weights=tmp_path / "last.pt") for _ in range(2))
    assert (sites(first), first.sha256) == ({"dropout": 0.3}, second.sha256)


class Marker:
    """Leaves a file behind when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_code_in_a_pickle_runs_only_when_trusted(tmp_path):
    path, marker = tmp_path / "checkpoint.pt", tmp_path / "marker"
    torch.save({"model": trained(), "extra": Marker(marker), "mean": np.zeros(4)}, path)
    with pytest.raises(edgemp.EdgempError, match=r"runs code.*--trust-pickle"):
        edgemp.freeze(path)
    assert not marker.exists()
    with pytest.raises(edgemp.EdgempError, match=r"'mean'.*input_scaler"):
        edgemp.freeze(path, trust_pickle=True)
    assert_same(edgemp.freeze(path, trust_pickle=True, input_scaler=(0, 1)), trained())
    assert marker.exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (nn.Linear(4, 2).state_dict(), "do not fit.*lacks '0.bias'"),
        (models.sequential().state_dict() | {"0.bias": torch.zeros(9)}, "size mismatch for 0.bias"),
        ({"online": trained().state_dict(), "target": models.sequential().state_dict()}, "several sets.*online"),
        ({"model": trained().state_dict(), "args": argparse.Namespace()}, "argparse.Namespace.*--trust-pickle"),
    ],
)
def test_weights_that_are_unusable(contents, message, tmp_path):
    torch.save(contents, tmp_path / "weights.pth")
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.freeze(FACTORY, ROWS, weights=tmp_path / "weights.pth")


def test_a_bare_state_dict_is_never_guessed_at(tmp_path):
    torch.save(trained().state_dict(), tmp_path / "weights.pth")
    save_file(trained().state_dict(), tmp_path / "weights.safetensors")
    for name in ("weights.pth", "weights.safetensors"):
        with pytest.raises(edgemp.EdgempError, match=r"state_dict.*--weights"):
            edgemp.freeze(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.h5", b"\x89HDF", "Keras cannot open"),
        ("model.keras", b"PK", "Keras cannot open"),
        ("model.tflite", b"TFL3", "TensorFlow"),
        ("model.emp", b"PK", "already a bundle"),
        ("model.py", b"", "model.py:build"),
        ("model.pt", b"", "damaged"),
        ("model.pt", b"version https://git-lfs.example/spec", "Git LFS pointer"),
        ("model.json", b'{"layers": []}', "is JSON"),
        ("model.npz", b"PK", "file of arrays"),
        ("model.pkl", pickle.dumps(StandardScaler()), "scikit-learn.*skl2onnx"),
        ("model.bin", b"weights in a format of their own", "cannot be read as ONNX, TorchScript"),
        ("model.onnx", b"weights in a format of their own", "is not an ONNX file"),
        ("model.pt2", b"PK\x03\x04 cut short", "damaged"),
        ("model.safetensors", b"\x08 cut short", "cannot be read"),
        ("model.onnx", b"", "damaged"),
        ("model.onnx", b"\x08\x07\x3a\xff\xff", "damaged"),
    ],
)
def test_files_that_are_no_model(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.freeze(tmp_path / name)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("missing.pt", "Cannot read the model missing.pt"),
        ("missing.py:build", "Cannot build.*no file"),
        ("tests.importers.models:missing", "has no 'missing'"),
        ("torch.nn:Linear", "needs no arguments"),
        ("builtins:dict", "must return an nn.Module"),
        (".", "is a folder"),
    ],
)
def test_models_that_cannot_be_found(model, message):
    with pytest.raises(edgemp.EdgempError, match=message):
        edgemp.freeze(model)


def test_an_export_in_eval_mode_keeps_dropout_off_a_skip():
    model = models.Model(lambda m, x: m.fc1(m.drop(x))[:, :4] + x).eval()
    assert_same(edgemp.freeze(torch.export.export(model, (EXAMPLE,)), ROWS), model)
