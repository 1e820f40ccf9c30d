"""Find the statistics that a training library keeps beside a network, and applies outside it.

A network that is frozen without them runs and gives plausible numbers, so nothing later would notice. They are known by
the words in their names or by their sizes, because each library lays out its checkpoints differently.
"""

import re
from collections.abc import Iterator, Mapping
from inspect import isclass, ismodule, isroutine
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CENTRES = {"mean", "means", "mu", "center", "centre", "median", "min", "mins", "offset", "shift", "loc"}
_SPREADS = {"std", "stds", "stddev", "sigma", "var", "variance", "scale", "scales", "max", "range"}
_INPUTS = {"x", "in", "input", "inputs", "obs", "observation", "observations", "feature", "features"}
_OUTPUTS = {"y", "out", "output", "outputs", "target", "targets", "label", "labels"}
_NORMALISER = re.compile(r"scal(ers?|ing)|rms|whiten.*|(vec)?(normali|standardi)[sz].*")
# These belong to training, or to the critic of a policy.
_UNRELATED = re.compile(
    r"optim.*|sched.*|lr|grad.*|amp|rew(ard)?s?|ret(urn)?s?|loss(es)?|adv(antage)?s?|log(std)?|noise|metrics?"
    r"|episodes?|critics?|privileged|vf|discriminator|shadow"
)
# These usually do too, unless the sizes say otherwise.
_DOUBTFUL = {"best", "history", "value"}
_MAX_NESTING = 6


def spare_statistics(contents: Any, model: nn.Module, prefix: str, inputs: int, outputs: int) -> dict[str, list[str]]:
    """Name the statistics in a checkpoint that `model` lacks, under the argument of `freeze` that would supply them.

    `prefix` is where the model itself lies in the checkpoint, and `inputs` and `outputs` are its widths.
    """
    own = [tensor.detach().double().numpy().ravel() for tensor in _tensors_of(model)]
    copies = tuple(f".{name}" for name in model.state_dict())  # A target network has the model's own names.
    leaves = dict(_leaves(contents, "", _MAX_NESTING))
    spare = {}
    for path, values in leaves.items():
        is_in_model = f".{path}".endswith(copies) or any(_are_same(values.ravel(), each) for each in own)
        if values.size and not is_in_model and _may_be_a_statistic(path, leaves, _words(prefix)):
            spare[path] = values
    found: dict[str, list[str]] = {"input_scaler": [], "output_scaler": []}
    for path, values in spare.items():
        words = _words(path) - _words(prefix)
        fits_inputs, fits_outputs = (_is_one_of_a_pair(path, spare, width) for width in (inputs, outputs))
        if fits_inputs or fits_outputs or (not words & _DOUBTFUL and _is_a_scaler(path, values.size, list(spare))):
            is_for_outputs = (words & _OUTPUTS or (fits_outputs and not fits_inputs)) and not words & _INPUTS
            found["output_scaler" if is_for_outputs else "input_scaler"].append(path)
    return found


def holds_statistics(model: nn.Module, width: int) -> bool:
    """Tell whether a model has a vector for this many columns that is no layer's weight or bias."""
    learned = {id(tensor) for name, tensor in model.named_parameters() if re.search("weight|bias|log_?std", name)}
    return any(tensor.numel() == width and id(tensor) not in learned for tensor in _tensors_of(model))


def _may_be_a_statistic(path: str, leaves: Mapping[str, Any], own_words: set[str]) -> bool:
    words, (parent, dot, last) = _words(path), path.rpartition(".")
    is_of_a_layer = last in ("weight", "bias") and "scaler" not in _words(parent.rpartition(".")[2])
    if is_of_a_layer or any(map(_UNRELATED.fullmatch, words - own_words)):
        return False
    # It is the loss scaler of mixed-precision training, or an optimiser's record of one parameter.
    if f"{parent}{dot}growth_factor" in leaves or re.search(r"state\.\d+$", parent):
        return False
    return f"{parent}{dot}num_batches_tracked" not in leaves or _says_what_it_scales(words)  # Or it is a BatchNorm.


def _is_one_of_a_pair(path: str, spare: Mapping[str, Any], width: int) -> bool:
    """Two vectors side by side, with a number for each column, are a scaler under any name."""
    if width > 1 and spare[path].shape == (2, width):
        return True
    parent = path.rpartition(".")[0]
    alike = [each for each in spare if spare[each].squeeze().shape == (width,) and each.rpartition(".")[0] == parent]
    # Settings often come in twos, as Adam's betas do.
    return path in alike and len(alike) > 1 and (width > 2 or bool(_words(" ".join(alike)) & _SPREADS))


def _is_a_scaler(path: str, size: int, others: list[str]) -> bool:
    """A lone `std` is a policy's action noise, and a lone number such as `max_steps` is a setting."""
    words = _words(path)
    if not words & (_CENTRES | _SPREADS):
        return size > 1 and any(map(_NORMALISER.fullmatch, words))
    if _says_what_it_scales(words) or "y" in words or (size > 1 and words & _CENTRES):
        return True
    last = _words(path.rpartition(".")[2])
    if size == 1 and last - _CENTRES - _SPREADS - _OUTPUTS - {"data", "train", "running", "norm"}:
        return False
    # What is left counts if it is one of a pair, as `mean` and `std` are.
    partners = _SPREADS if words & _CENTRES else _CENTRES
    subject = words - _CENTRES - _SPREADS
    return any(_words(other) & partners and _words(other) - _CENTRES - _SPREADS == subject for other in others)


def _says_what_it_scales(words: set[str]) -> bool:
    return bool(words & _INPUTS) or any(map(_NORMALISER.fullmatch, words))


def _words(path: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[xy](?=mean|std|m[ai][xn])|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path)}


def _leaves(contents: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield every array and number in a checkpoint with its path, also from inside pickled objects."""
    if isinstance(contents, Tensor):
        contents = contents.detach().double().numpy() if _is_plain(contents) else np.zeros(0)
    if isinstance(contents, list | tuple) and all(isinstance(item, Real) for item in contents):
        contents = np.array(contents, float if len(contents) > 2 else None)
    if isinstance(contents, bytes) or (isinstance(contents, str) and contents.startswith("{")):
        contents = np.zeros((1, 1, 2, 2))  # It was serialised on its own, so only its name can tell.
    if hasattr(contents, "transform") and hasattr(contents, "n_features_in_") and not hasattr(contents, "scale_"):
        path, contents = f"{path}.scaler", np.zeros(2)  # It is another of scikit-learn's fitted transformers.
    if isinstance(contents, np.ndarray | Real) or hasattr(contents, "iloc"):
        if np.asarray(contents).dtype.kind == "f":
            yield path, np.asarray(contents)
        if not hasattr(contents, "columns"):
            return
        contents = dict(contents.iterrows())
    parts: Any = ()
    if isinstance(contents, nn.Module):
        parts = contents.state_dict().items()
    elif isinstance(contents, Mapping):
        parts = contents.items()
    elif isinstance(contents, list | tuple):
        parts = enumerate(contents)
    elif not (isroutine(contents) or isclass(contents) or ismodule(contents)):
        names = [*getattr(contents, "__dict__", ()), *getattr(contents, "__slots__", ())]
        parts = [(name, getattr(contents, name, None)) for name in names]
    for key, part in parts if depth else ():
        yield from _leaves(part, f"{path}.{key}" if path else str(key), depth - 1)


def _tensors_of(model: nn.Module) -> Iterator[Tensor]:
    """A factory may have copied the statistics into buffers or plain attributes of its own."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    for value in (*model.parameters(), *model.buffers(), *attributes):
        if isinstance(value, Tensor) and _is_plain(value):
            yield value


def _is_plain(tensor: Tensor) -> bool:
    has_values = not (tensor.is_meta or nn.parameter.is_lazy(tensor))
    return has_values and tensor.is_floating_point() and tensor.layout == torch.strided


def _are_same(first: Any, second: Any) -> bool:
    """Constant arrays, such as a fresh bias, would match by chance."""
    is_comparable = first.shape == second.shape and first.size > 1 and np.ptp(first) > 0
    return is_comparable and np.allclose(first, second, rtol=1e-6, atol=0)
