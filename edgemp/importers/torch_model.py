"""The PyTorch front end: find how a module is called, and capture it."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import fields, is_dataclass
from itertools import combinations, count, islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_unflatten

from edgemp.arrays import Float64
from edgemp.errors import EdgempError
from edgemp.files import PathLike
from edgemp.importers import refusals, torch_files
from edgemp.importers.builder import Builder
from edgemp.importers.capture import Capture, Examples, Feed, Shape, chosen_outputs, wrong_width
from edgemp.importers.torch_recorder import DropoutOff, Recorder
from edgemp.importers.torch_state import borrowed
from edgemp.importers.wiring import Value

_MAX_DIVISIONS = 2_000


@contextmanager
def open_module(
    given: Any, output: str | Sequence[str] | None, weights: PathLike | None, trust_pickle: bool
) -> Iterator["ModuleSource"]:
    model = torch_files.load_model(given, trust_pickle)
    program = model if isinstance(model, ExportedProgram) else None
    with borrowed(model.module() if isinstance(model, ExportedProgram) else model) as module:
        if weights is not None:
            torch_files.load_weights(module, weights, trust_pickle)
        yield ModuleSource(module, output) if program is None else ProgramSource(module, output, program)


class ModuleSource:
    """A module states neither its inputs' shapes nor whether it takes a batch, so these are found by calling it."""

    def __init__(self, module: nn.Module, output: str | Sequence[str] | None) -> None:
        self._module = module
        self._output = output
        self._keys: tuple[str, ...] | None = None
        self._tensors = [tensor for tensor in module.state_dict().values() if isinstance(tensor, Tensor)]
        if any(map(nn.parameter.is_lazy, self._tensors)):
            raise EdgempError("The model has lazy layers without weights. Train it or load its weights first.")
        self._matrices = [tensor for tensor in self._tensors if tensor.ndim == 2 and tensor.is_floating_point()]
        self._dtype = next(
            (weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32
        )

    @property
    def width(self) -> int | None:
        return None

    def capture(self, examples: Examples | None) -> Capture:
        self._keys = examples.keys if examples else None
        self._set_training(False)
        feed = self._find_feed(examples)
        row = examples.rows[0] if examples else np.zeros(feed.width)
        builder = Builder(feed.width)
        recorder = Recorder(builder, self._module)
        with torch.inference_mode():
            arguments = self._arguments(feed, row)
            for tensor, units in zip(arguments, feed.units(builder.wiring.input_units), strict=True):
                recorder.mark(tensor, units)
            with recorder.following_modules(), _explained():
                values = [recorder.value_of(tensor) for tensor in self._call(arguments, recorder)]
        network = builder.network([Value(feed.first_row(v.numbers), feed.first_row(v.units)) for v in values])
        self._check_training_hides_nothing(feed, row, recorder)

        def run(rows: Float64) -> Float64:
            with _explained():
                return np.array([self._outputs(feed, row) for row in rows])

        return Capture(network, run)

    def _set_training(self, training: bool) -> None:
        if hasattr(self._module, "training"):  # torch.jit.freeze removes it
            self._module.train(training)

    def _check_training_hides_nothing(self, feed: Feed, row: Float64, evaluation: DropoutOff) -> None:
        training = DropoutOff()
        try:
            with borrowed(self._module) as module:  # a running normaliser would learn from this call
                twin = self._on(module)
                twin._set_training(True)
                twin._call(twin._arguments(feed, row), training)
        except Exception as error:  # the user's code may raise anything
            warnings.warn(
                f"The model fails in train mode ({refusals.summary(error)}), so dropout that runs only there"
                " would be missed. Check the sites with `edgemp inspect`.",
                stacklevel=4,
            )
            return
        if training.dropouts != evaluation.dropouts:
            raise EdgempError(
                f"The model has dropout rates {[rate for _, rate in training.dropouts]} in train mode but"
                f" {[rate for _, rate in evaluation.dropouts]} in eval mode: a branch such as `if self.training:`"
                " hides a site. Call nn.Dropout, or F.dropout(x, p, self.training), outside the branch."
            )
        hidden = [draw for draw in training.draws if draw not in evaluation.draws]
        if masks := [draw for draw in hidden if "normal" not in draw and "randn" not in draw]:
            raise refusals.refusal(f"{masks[0]}, which the model calls in train mode only", refusals.RANDOM)
        if hidden:
            warnings.warn(f"Noise that the model adds in train mode ({hidden[0]}) is left out.", stacklevel=4)

    def _on(self, module: nn.Module) -> "ModuleSource":
        twin = copy(self)
        twin._module = module
        return twin

    def _find_feed(self, examples: Examples | None) -> Feed:
        widths = [examples.rows.shape[1]] if examples else [matrix.shape[1] for matrix in self._matrices[:1]]
        sizes = {*widths, *(size for tensor in self._tensors for size in tensor.shape)}
        telling_batch = next(size for size in count(5) if size not in sizes)  # no other axis can be taken for it
        errors: list[Exception] = []
        for width in widths:
            row = examples.rows[0] if examples else np.random.default_rng(0).normal(size=width)
            divisions = [examples.shapes] if examples and examples.shapes else self._divisions(width)
            for batch in (telling_batch, 1, None):
                feeds = [Feed(shapes, batch) for shapes in divisions]
                if working := [feed for feed in feeds if self._works(feed, row, errors)]:
                    self._check_alike(working, row)
                    return working[0]
        problem = f" ({refusals.summary(errors[0])})" if errors else ""
        if examples is None:
            raise EdgempError(f"The model does not tell its input's width{problem}. Give typical rows: --inputs.")
        raise EdgempError(
            f"The model cannot be called on rows of {widths[0]} values{problem}. Check the width of inputs;"
            " for a model with several arguments, give a tuple of arrays." + self._layers_at_fault()
        )

    def _layers_at_fault(self) -> str:
        """Recurrent and convolutional models usually fail on flat rows, before they can be recorded."""
        for path, module in self._module.named_modules():
            kind = getattr(module, "original_name", type(module).__name__)
            if hasattr(nn, kind) and (reason := refusals.known_reason(kind)):
                return f" Besides, layer {path!r} is a {kind}: {reason}"
        return ""

    def _divisions(self, width: int) -> list[tuple[Shape, ...]]:
        """Every way to share a row among the arguments of `forward`."""
        cuts = islice(combinations(range(1, width), max(1, len(self._required())) - 1), _MAX_DIVISIONS)
        return [tuple((stop - start,) for start, stop in pairwise((0, *cut, width))) for cut in cuts]

    def _required(self) -> list[str]:
        forward = self._module.forward
        if hasattr(forward, "schema"):
            return [argument.name for argument in forward.schema.arguments[1:] if not argument.has_default_value()]
        parameters = inspect.signature(forward).parameters.values()
        return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

    def _works(self, feed: Feed, row: Float64, errors: list[Exception]) -> bool:
        try:
            outputs = self._call(self._arguments(feed, row), DropoutOff())
        except EdgempError:
            raise
        except Exception as error:  # the user's code may raise anything
            errors.append(error)
            return False
        return feed.batch in (1, None) or any(feed.batch in output.shape for output in outputs)

    def _check_alike(self, feeds: list[Feed], row: Float64) -> None:
        probe = row + np.random.default_rng(0).normal(size=row.shape)
        first, *others = (self._outputs(feed, probe) for feed in feeds)
        if not all(other.shape == first.shape and np.allclose(other, first) for other in others):
            raise EdgempError("The model takes several arguments, whose widths are unclear. Give a tuple of arrays.")

    def _arguments(self, feed: Feed, row: Float64) -> list[Tensor]:
        return [torch.tensor(part, dtype=self._dtype) for part in feed.arguments(row)]

    def _outputs(self, feed: Feed, row: Float64) -> Float64:
        outputs = self._call(self._arguments(feed, row), DropoutOff())
        return np.concatenate([feed.first_row(output.detach().double().numpy()) for output in outputs])

    def _call(self, arguments: list[Tensor], mode: DropoutOff) -> list[Tensor]:
        with torch.inference_mode(), torch.jit.optimized_execution(False), mode:
            result = self._forward(arguments)
        outputs = dict(_named_tensors(result, ""))
        if not outputs:
            raise EdgempError(f"The model returns {type(result).__name__}. Return tensors, such as the mean action.")
        return [outputs[name] for name in chosen_outputs(list(outputs), self._output)]

    def _forward(self, arguments: list[Tensor]) -> Any:
        if self._keys is None:
            return self._module(*arguments)
        named = dict(zip(self._keys, arguments, strict=True))
        return self._module(**named) if set(self._required()) <= set(named) else self._module(named)


class ProgramSource(ModuleSource):
    """An exported program states its inputs, and has no modes."""

    def __init__(self, module: nn.Module, output: str | Sequence[str] | None, program: ExportedProgram) -> None:
        super().__init__(module, output)
        self._structure = program.call_spec.in_spec
        nodes = {node.name: node for node in program.graph.nodes}
        inputs = program.graph_signature.user_inputs
        self._leaves = [nodes[name].meta["val"] if name in nodes else name for name in inputs]
        tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        shapes = [tuple(size if isinstance(size, int) else size.node.hint or 2 for size in t.shape) for t in tensors]
        is_batched = any(len(shape) > 1 for shape in shapes)
        self._feed = Feed(tuple(shape[is_batched:] for shape in shapes), shapes[0][0] if is_batched else None)

    @property
    def width(self) -> int:
        return self._feed.width

    def _set_training(self, training: bool) -> None:
        """Its mode was fixed on export."""

    def _find_feed(self, examples: Examples | None) -> Feed:
        if examples and examples.rows.shape[1] != self.width:
            raise wrong_width(examples.rows.shape[1], self.width)
        return self._feed

    def _forward(self, arguments: list[Tensor]) -> Any:
        remaining = iter(arguments)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._structure)
        return self._module(*args, **kwargs)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except EdgempError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise EdgempError(
            f"The model failed when called ({refusals.summary(error)}). Check it on its inputs."
        ) from error


def _named_tensors(result: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Outputs are named by key, field or position, as in `0` or `heads.mean`."""
    if isinstance(result, Tensor):
        yield name or "0", result
        return
    if isinstance(result, torch.distributions.Distribution):
        raise EdgempError(f"The model returns a {type(result).__name__} distribution. Return its mean, as a tensor.")
    if is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in fields(result)}
    elif isinstance(result, tuple | list):
        result = dict(zip(getattr(result, "_fields", count()), result, strict=False))
    if isinstance(result, Mapping):
        for key, part in result.items():
            yield from _named_tensors(part, f"{name}.{key}" if name else str(key))
