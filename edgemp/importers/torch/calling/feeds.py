"""A module states neither its arguments' shapes nor whether it takes a batch. Find both by calling it."""

import inspect
import re
from itertools import combinations, count, islice, pairwise

import numpy as np
from torch import Tensor, nn

from edgemp.errors import EdgempError
from edgemp.importers import refusals
from edgemp.importers.capture import Examples, Feed, Shape, wrong_width
from edgemp.importers.torch.calling.calls import Caller
from edgemp.support.arrays import Float64

_MAX_DIVISIONS = 2_000


def certain_width(caller: Caller) -> int | None:
    """Return the width of the first dense layer, if the model runs on that many values and not on one more."""
    if caller.signature is not None:
        return caller.signature.feed.width
    width = next((tensor.shape[1] for tensor in _tensors(caller.module) if tensor.ndim == 2), None)
    if width and _working_feeds(caller, np.ones(width))[0] and not _working_feeds(caller, np.ones(width + 1))[0]:
        return width
    return None


def find_feed(caller: Caller, examples: Examples) -> Feed:
    if caller.signature is not None:
        feed = caller.signature.feed
        examples.check_keys(caller.signature.names)
        examples.check_fit(feed)
        return feed
    row = examples.rows[0]
    feeds, errors = _working_feeds(caller, row, examples.shapes)
    if not feeds:
        raise _misfit(caller, len(row), errors[0])
    probe = row + np.random.default_rng(0).normal(size=row.shape)
    first, *others = (caller.outputs(feed, probe) for feed in feeds)
    if not all(other.shape == first.shape and np.allclose(other, first) for other in others):
        raise EdgempError("The model takes several arguments, whose widths are unclear. Give a tuple of arrays.")
    return feeds[0]


def unknown_width(module: nn.Module) -> EdgempError:
    return _refused_layer(module) or EdgempError(
        "The model does not tell the width of its input. Give typical rows: inputs, or --inputs."
    )


def _working_feeds(
    caller: Caller, row: Float64, shapes: tuple[Shape, ...] | None = None
) -> tuple[list[Feed], list[Exception]]:
    """Return the feeds that run, with the first kind of batch for which any does, and what the others raised."""
    sizes = {len(row), *(size for tensor in _tensors(caller.module) for size in tensor.shape)}
    sizes.update(size for shape in shapes or () for size in shape)
    telling_batch = next(size for size in count(5) if size not in sizes)  # No other axis can be taken for it.
    divisions = [shapes] if shapes else divisions_of(len(row), len(caller.required_arguments()))
    feeds: list[Feed] = []
    errors: list[Exception] = []
    for batch in (telling_batch, 1, None):
        for feed in (Feed(division, batch) for division in divisions):
            try:
                outputs = caller.call(caller.arguments(feed, row))
            except EdgempError:
                raise
            except Exception as error:  # The user's code may raise anything.
                errors.append(error)
                continue
            if batch != telling_batch or any(batch in output.shape for output in outputs.values()):
                feeds.append(feed)
        if feeds:
            break
    return feeds, errors


def divisions_of(width: int, arguments: int) -> list[tuple[Shape, ...]]:
    """List every way to divide a row among the arguments of `forward`."""
    cuts = islice(combinations(range(1, width), min(max(arguments, 1), width) - 1), _MAX_DIVISIONS)
    return [tuple((stop - start,) for start, stop in pairwise((0, *cut, width))) for cut in cuts]


def _misfit(caller: Caller, given: int, error: Exception) -> EdgempError:
    if refusal := _refused_layer(caller.module):
        return refusal
    if methods := _methods_in_place_of_forward(caller, error):
        return EdgempError(
            "The model has no usable forward(). Give the method that predicts, as in freeze(model.NAME, rows), or"
            f" return it from the factory. It has {refusals.some(methods)}."
        )
    if re.search("requires?.grad", str(error)):
        return refusals.refusal("the model", refusals.AUTOGRAD)
    if shape := _window_shape(caller.module):
        return EdgempError(
            f"The model cannot be called on these rows ({refusals.summary(error)}). It has a convolution, so give"
            f" inputs in the shape that it takes, such as {shape}. On the command line, that is a .npy file."
        )
    if (needed := certain_width(caller)) and needed != given:
        return wrong_width(given, needed)
    return EdgempError(
        f"The model cannot be called on rows of {given} values ({refusals.summary(error)}). Check the width of"
        " inputs; for a model with several arguments, give a tuple of arrays. If it takes windows, give the shape"
        " (n, steps, features). If it keeps a state from a batch, reset that. If it is passed the state of a cell that"
        " is written by hand, name that with state= (--state)."
    )


def _methods_in_place_of_forward(caller: Caller, error: Exception) -> list[str]:
    """Policies often have `act` and the like, and a `forward` that is missing, takes nothing or only raises."""
    takes_nothing = isinstance(error, TypeError) and not caller.required_arguments()
    if caller.method or not (takes_nothing or isinstance(error, NotImplementedError)):
        return []
    members = inspect.getmembers(type(caller.module), inspect.isfunction)
    return [name for name, _ in members if not name.startswith("_") and not hasattr(nn.Module, name)]


def _refused_layer(model: nn.Module) -> EdgempError | None:
    """A model with such a layer tends to fail on flat rows, before it can be recorded."""
    for path, module in model.named_modules():
        kind = getattr(module, "original_name", type(module).__name__)
        if hasattr(nn, kind) and (reason := refusals.known_reason(kind)):
            return refusals.refusal(f"layer {path!r} ({kind})", reason)
    return None


def _window_shape(model: nn.Module) -> str | None:
    """Describe the input of the model's first convolution, if its first weights are those of one."""
    weight = next((tensor for tensor in model.parameters() if tensor.ndim > 1), None)
    if weight is None or weight.ndim not in (3, 4):
        return None
    return "(rows, channels, length)" if weight.ndim == 3 else "(rows, channels, height, width)"


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
