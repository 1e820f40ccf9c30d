"""Find a model's weights among all that a checkpoint holds."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from edgemp.errors import EdgempError
from edgemp.importers.paths import split_part
from edgemp.importers.refusals import some
from edgemp.importers.torch import files
from edgemp.support.files import PathLike

State = dict[str, Tensor]

_OF_A_LAYER = re.compile(r"weight|bias|mean|var|(?<!log_)(?<!log)std|scale")


def load_weights(model: nn.Module, given: PathLike, trust_pickle: bool) -> None:
    """Load the one group of tensors in the file that has the model's names. `FILE:PREFIX` chooses among several."""
    if not isinstance(given, str | os.PathLike):
        raise EdgempError(f"weights must be a file's path, not {type(given).__name__}.")
    path, chosen = split_part(given)
    needed = set(model.state_dict())
    groups = dict(_state_dicts(files.read(path, trust_pickle)))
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
    if spare := set(fitting[prefix]) - needed:
        warnings.warn(f"{path} also holds {some(spare)}, which the model lacks. They are left out.", stacklevel=2)
    try:
        model.load_state_dict({name: fitting[prefix][name] for name in needed})
    except RuntimeError as error:
        problem = " ".join(str(error).splitlines()[:2]).expandtabs(1)  # a heading, then a line for each tensor
        raise EdgempError(f"The weights in {path} do not fit the model. Check its sizes. {problem}") from error


def _only_prefix(fitting: dict[str, State], needed: set[str], path: PathLike) -> str:
    first, *others = [prefix for prefix, state in fitting.items() if set(state) == needed] or fitting
    if not all(torch.equal(fitting[first][name], fitting[other][name]) for other in others for name in needed):
        raise EdgempError(
            f"{path} holds several sets of weights that fit: {[first, *others]}. Choose one, as in {path}:{first}."
        )
    if layers := set(filter(_OF_A_LAYER.search, set(fitting[first]) - needed)):
        raise EdgempError(
            f"The weights in {path} do not fit the model, which may lack a layer or a normaliser: it has no place for"
            f" {some(layers)}. If the output does not need them, name the prefix, as in {path}:{first}"
        )
    return first


def _state_dicts(contents: Any) -> Iterator[tuple[str, State]]:
    for place, part in files.nested(contents):
        if isinstance(part, nn.Module):
            yield place, part.state_dict()
        elif isinstance(part, Mapping):
            yield place, {str(key): value for key, value in part.items() if isinstance(value, Tensor)}


def _under_prefixes(group: State, needed: set[str]) -> Iterator[tuple[str, State]]:
    """DataParallel, torch.compile and Lightning each put a prefix on every name."""
    anchor = min(needed, default="")
    for key in group:
        prefix = key.removesuffix(anchor)
        if key.endswith(anchor) and prefix[-1:] in ("", "."):
            state = {name.removeprefix(prefix): value for name, value in group.items() if name.startswith(prefix)}
            if set(state) >= needed:
                yield prefix, state
