"""Find a model's weights among all that a checkpoint holds."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgemp.errors import EdgempError
from edgemp.importers.paths import split_part
from edgemp.importers.refusals import some
from edgemp.importers.torch.loading import files
from edgemp.support.files import PathLike

State = dict[str, Tensor]

_OF_A_LAYER = re.compile("weight|bias")


def load_weights(model: nn.Module, given: PathLike, trust_pickle: bool) -> files.Loaded:
    """Load the one group of tensors in the file that has the model's names. `FILE:PREFIX` chooses among several."""
    if not isinstance(given, str | os.PathLike):
        raise EdgempError(f"weights must be a file's path, not {type(given).__name__}.")
    path, chosen = split_part(given)
    needed = set(model.state_dict())
    checkpoint = files.read(path, trust_pickle)
    # A part that was compiled on its own has this in the middle of its names.
    wrapper = "" if any("_orig_mod." in name for name in needed) else "._orig_mod"
    groups = {
        place: {name.replace(wrapper, ""): value for name, value in group.items()}
        for place, group in _state_dicts(checkpoint)
    }
    fitting = {
        f"{place}{prefix}".rstrip("."): state
        for place, group in groups.items()
        for prefix, state in _under_prefixes(group, needed)
    }
    if not fitting:
        found = max(groups.values(), key=lambda group: len(needed.intersection(group)), default={})
        raise EdgempError(
            f"The weights in {path} do not fit the model. It lacks {some(needed.difference(found))}, and has"
            f" besides {some(set(found) - needed)}. Build the model with the layers' names that it was trained with."
        )
    prefix = _only_prefix(fitting, needed, path) if chosen is None else chosen.rstrip(".")
    if prefix not in fitting:
        raise EdgempError(f"{path} has no weights that fit the model under {chosen!r}. Choose among {list(fitting)}.")
    _check_spare(set(fitting[prefix]) - needed, needed, f"{path}:{prefix}", is_chosen=chosen is not None)
    try:
        model.load_state_dict({name: fitting[prefix][name] for name in needed})
    except RuntimeError as error:
        # The message has a heading, and then a line for each tensor.
        problem = " ".join(str(error).splitlines()[:2]).expandtabs(1)
        raise EdgempError(f"The weights in {path} do not fit the model. Check its sizes. {problem}") from error
    return files.Loaded(model, checkpoint, prefix)


def _check_spare(spare: set[str], needed: set[str], place: str, is_chosen: bool) -> None:
    """Naming the prefix says that other heads may be left out, but no output can do without a step of a Sequential."""
    layers = set(filter(_OF_A_LAYER.search, spare))
    sequences = {sequence for name in needed for sequence in _sequences_around(name)}
    if steps := {name for name in layers if sequences & _sequences_around(name)}:
        raise EdgempError(
            f"The weights in {place.rstrip(':')} do not fit the model, which lacks the layers for {some(steps)}. Build"
            " the model as it was trained. To stop at an earlier layer, give output=layer:NAME."
        )
    if layers and not is_chosen:
        raise EdgempError(
            f"The weights do not fit the model, which may lack a layer: it has no place for {some(layers)}."
            f" If the output does not need them, name the prefix, as in {place}"
        )
    if spare:
        warnings.warn(f"The checkpoint also holds {some(spare)}, which the model lacks and leaves out.", stacklevel=3)


def _sequences_around(name: str) -> set[str]:
    """Return the paths of the numbered containers that a tensor lies in, such as `trunk` for `trunk.2.weight`."""
    parts = name.split(".")
    return {".".join(parts[:at]) for at, part in enumerate(parts) if part.isdigit()}


def _only_prefix(fitting: dict[str, State], needed: set[str], path: PathLike) -> str:
    """A set with spare layers is another network. One with only a spare counter or `log_std` may be the one meant."""
    whole = [prefix for prefix, state in fitting.items() if not any(map(_OF_A_LAYER.search, set(state) - needed))]
    first, *others = sorted(whole or fitting, key=lambda prefix: len(fitting[prefix]))
    if not all(torch.equal(fitting[first][name], fitting[other][name]) for other in others for name in needed):
        raise EdgempError(
            f"{path} holds several sets of weights that fit: {[first, *others]}. Choose one, as in {path}:{first}."
        )
    return first


def _state_dicts(contents: Any) -> Iterator[tuple[str, State]]:
    for place, part in files.nested(contents):
        if isinstance(part, nn.Module):
            yield place, part.state_dict()
        elif isinstance(part, Mapping):
            yield place, {str(key): tensor for key in part if isinstance(tensor := _converted(part[key]), Tensor)}


def _converted(value: Any) -> Any:
    """RLlib, for one, saves weights as NumPy arrays."""
    is_array = isinstance(value, np.ndarray) and value.dtype.char in "efdl" and value.dtype.isnative
    return torch.from_numpy(value.copy()) if is_array else value


def _under_prefixes(group: State, needed: set[str]) -> Iterator[tuple[str, State]]:
    """DataParallel, torch.compile and Lightning each put a prefix on every name."""
    anchor = min(needed, default="")
    for key in group:
        prefix = key.removesuffix(anchor)
        if key.endswith(anchor) and prefix[-1:] in ("", "."):
            state = {name.removeprefix(prefix): value for name, value in group.items() if name.startswith(prefix)}
            if set(state) >= needed:
                yield prefix, state
