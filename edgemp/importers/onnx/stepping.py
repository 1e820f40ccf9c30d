"""ONNX models with memory: inputs and outputs that are a state, and sequences that are whole runs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from onnx import ModelProto

from edgemp.errors import EdgempError
from edgemp.importers import runs
from edgemp.importers.building.builder import NetworkBuilder
from edgemp.importers.building.outputs import network_of
from edgemp.importers.building.states import layer_ends, new_state, without_states
from edgemp.importers.building.wiring import Value
from edgemp.importers.capture import Capture, Examples, Feed, Shape
from edgemp.importers.finishing import checks
from edgemp.importers.onnx import files
from edgemp.importers.onnx.evaluation import Array, Runner
from edgemp.importers.onnx.model import OPEN, OnnxSource
from edgemp.importers.onnx.recurrent import CONVERTERS
from edgemp.support.arrays import Float64


class SteppingSource(OnnxSource):
    """A model that has nothing to do with time is left to the base class."""

    def __init__(self, given: Path | ModelProto, output: str | Sequence[str] | None, pairs: Mapping[str, str]) -> None:
        super().__init__(given, output)
        self._were_chosen = output is not None
        self._defaults = dict(self._weights)
        graph = self._model.graph
        for names, stated, what in ((pairs, graph.input, "input"), (pairs.values(), graph.output, "output")):
            known = [value.name for value in stated]
            if strays := [name for name in names if name not in known]:
                known = [name for name in known if name not in self._weights]
                raise EdgempError(f"state names the {what} {strays[0]!r}, but the model's {what}s are {known}.")
        self._pairs = dict(pairs)
        self._pairs = self._ends_of_layers() | self._pairs
        if not self._were_chosen:
            self._answers = without_states(self._answers, self._pairs.values())
        # An input that has a default value counts as a weight, unless it is a state, which then starts from it.
        self._weights = {name: value for name, value in self._defaults.items() if name not in self._pairs}
        self._keep(self._answers)
        while more := [self._pairs[name] for name in self._states if self._pairs[name] not in self._outputs]:
            self._keep([*self._outputs, *dict.fromkeys(more)])

    @property
    def width(self) -> int | None:
        if self._states:
            return self._signals.width
        return None if self._layers else super().width

    def capture(self, examples: Examples | None) -> Capture:
        if self._states:
            return self._with_state(examples)
        if self._layers and (axis := self._time_axis()) is not None:
            if examples is None:
                raise runs.needs_inputs()
            steps, rest = divmod(examples.rows.shape[1], self._whole().width)
            if steps == 1 and not rest and not examples.are_windows:
                return self._taking_runs(axis, examples)
            self._take_whole(self._whole(axis, max(steps, 1)))
        elif self._layers and (sizes := self._layer_sizes(self._whole())):
            steps, batch = sizes
            if steps == 1 and self._stated_width:
                super().capture(None)  # A layer that is refused has no ends to pair, so its refusal comes first.
            runs.check_export(steps, self._whole().width, examples)
            if batch == 1 and OPEN not in self._whole_shapes[0][:1] and self._batch == steps:  # Time comes first.
                self._take_whole(self._whole())
        elif examples and not examples.are_windows and examples.rows.shape[1] == self._whole().width:
            self._check_steps_are_apart(runs.rows_near(examples.rows[0]))
        return super().capture(examples)

    def _check_steps_are_apart(self, rows: Float64) -> None:
        """Each row would be a window of one step, though a convolution along an open axis is meant to see the past."""
        for axis in {at for shape in self._whole_shapes if shape[2:] for at in (1, 2) if shape[at] == OPEN}:
            try:
                steps, whole = [self._on_run(axis, row[None]) for row in rows], self._on_run(axis, rows)
            except (EdgempError, ValueError):  # Its inputs do not take runs along this axis.
                continue
            runs.check_whole_run(steps, whole)

    @property
    def _layers(self) -> list[Runner]:
        return [runner for runner in self._runners if runner.node.op_type in CONVERTERS]

    @property
    def _states(self) -> list[str]:
        return [value.name for value in self._inputs if value.name in self._pairs]

    @property
    def _signals(self) -> Feed:
        shapes = zip(self._inputs, self._whole().shapes, strict=True)
        return Feed(tuple(shape for value, shape in shapes if value.name not in self._pairs), None)

    def _whole(self, time_axis: int | None = None, steps: int = 1) -> Feed:
        """Feed every input with all of its axes. An open axis has a size of one, unless it is time."""

        shapes = []
        for value, shape in zip(self._inputs, self._whole_shapes, strict=True):
            time = None if value.name in self._pairs else time_axis
            shapes.append(tuple(size or (steps if axis == time else 1) for axis, size in enumerate(shape)))
        return Feed(tuple(shapes), None)

    def _take_whole(self, feed: Feed) -> None:
        self._shapes, self._whole_shapes, self._batch = feed.shapes, feed.shapes, None

    def _ends_of_layers(self) -> dict[str, str]:
        """Follow the model with every input as a state, and see which ones a recurrent layer carries to an output."""
        graph = self._model.graph
        starts = [name for runner in self._layers for name in runner.node.input[5:7] if name]
        behind = {*starts, *(name for node in files.nodes_behind(graph.node, starts) for name in node.input)}
        if not (candidates := behind & {value.name for value in graph.input}):
            return {}
        with suppress(EdgempError):  # Whatever is wrong will be met again if the chosen outputs need it.
            self._weights = {name: value for name, value in self._defaults.items() if name not in candidates}
            self._keep([value.name for value in graph.output])
            builder, feed = NetworkBuilder(1), self._whole()
            names, zeros = [value.name for value in self._inputs], np.zeros(feed.width)
            units = list(map(partial(new_state, builder.wiring), names, feed.arguments(zeros)))
            outputs = self._followed(builder, self._evaluated(feed, zeros), self._by_name([each for _, each in units]))
            return {name: end for name, end in zip(names, layer_ends(builder.wiring, outputs), strict=True) if end}
        return {}

    def _with_state(self, examples: Examples | None) -> Capture:
        signals, feed, names = self._signals, self._whole(), [value.name for value in self._inputs]
        if not signals.shapes:
            raise EdgempError("Every input of the model is a state, so nothing is left to predict from.")
        if examples:
            examples.check_keys([name for name in names if name not in self._pairs])
            examples.check_fit(signals)
        initial = {
            name: np.broadcast_to(self._defaults.get(name, 0.0), shape)
            for name, shape in zip(names, feed.shapes, strict=True)
            if name in self._pairs
        }

        def beside(row: np.ndarray, state: Mapping[str, np.ndarray]) -> np.ndarray:
            """Put the signals and the state into one row, in the order of the model's inputs."""
            parts = iter(signals.arguments(row))
            return np.concatenate([(state[name] if name in state else next(parts)).ravel() for name in names])

        builder = NetworkBuilder(signals.width)
        states = {name: new_state(builder.wiring, name, values) for name, values in initial.items()}
        units = beside(builder.wiring.input_units, {name: units for name, (_, units) in states.items()})
        arrays = self._evaluated(feed, beside(np.zeros(signals.width), initial))
        outputs = self._followed(builder, arrays, self._by_name(feed.units(units)))
        for name, (node, _) in states.items():
            builder.wiring.updates[node] = update = outputs[self._pairs[name]]
            if update.units.size != node.width:
                sizes = f"{node.width} values, but its output {self._pairs[name]!r} has {update.units.size}"
                raise EdgempError(f"The state {name!r} has {sizes}. Pair each input with its next value.")
        network = network_of(builder.wiring, {name: outputs[name] for name in self._answers}, signals)
        runs.check_steppable(network, builder.wiring)

        def stepped(rows: Float64) -> Iterator[dict[str, Array]]:
            state = initial
            for row in rows:
                results = self._results(feed, beside(row, state))
                state = {name: results[self._pairs[name]] for name in state}
                yield {name: results[name] for name in self._answers}

        def run(rows: Float64) -> Float64:
            answers = [np.concatenate([each.ravel() for each in step.values()]) for step in stepped(rows)]
            return checks.with_dropout_off(network, rows, np.array(answers, np.float64))

        if self._layers and (axis := self._time_axis()) is not None:
            rows = runs.rows_near(examples.rows[0] if examples else np.zeros(signals.width))
            whole = self._on_run(axis, np.array([beside(row, initial) for row in rows]))
            runs.check_whole_run(list(stepped(rows)), whole)
        return Capture(network, run, [outputs[name].shape for name in self._answers], aliases=self._aliases())

    def _on_run(self, axis: int, rows: Float64) -> dict[str, Float64]:
        """Join the rows along the axis of time, and call the model once. A state is taken from the first row."""
        inputs = zip(self._inputs, zip(*map(self._whole().arguments, rows), strict=True), strict=True)
        parts = [steps[0] if value.name in self._pairs else np.concatenate(steps, axis) for value, steps in inputs]
        feed = Feed(tuple(part.shape for part in parts), None)
        results = self._results(feed, np.concatenate([part.ravel() for part in parts]))
        return {name: results[name].astype(np.float64) for name in self._answers}

    def _layer_sizes(self, feed: Feed) -> Shape | None:
        """Return the steps and the batch that the first recurrent layer gets, unless the model fails on this feed."""
        layer = self._layers[0]
        with suppress(EdgempError):
            sizes = self._evaluated(feed, np.zeros(feed.width))[layer.node.input[0]].shape[:2]
            return sizes[::-1] if layer.attributes.get("layout") else sizes
        return None

    def _time_axis(self) -> int | None:
        axes = sorted({axis for shape in self._whole_shapes for axis, size in enumerate(shape) if size == OPEN})

        def is_time(axis: int, steps: int) -> bool:
            return (self._layer_sizes(self._whole(axis, steps)) or ())[:1] == (steps,)

        return next((axis for axis in axes if is_time(axis, runs.PROBE_STEPS) and is_time(axis, 1)), None)

    def _taking_runs(self, axis: int, examples: Examples) -> Capture:
        examples.check_keys([value.name for value in self._inputs])
        feed, row = self._whole(), examples.rows[0]
        builder = NetworkBuilder(feed.width)
        builder.wiring.takes_runs = True
        shadows = self._by_name(feed.units(builder.wiring.input_units))
        outputs: Mapping[str, Value] = self._followed(builder, self._evaluated(feed, row), shadows)
        on_run = partial(self._on_run, axis)
        names = runs.stepped_outputs(on_run, row, builder.wiring, outputs, self._were_chosen)
        self._answers, outputs = names, {name: outputs[name] for name in names}
        network = network_of(builder.wiring, outputs, feed)
        runs.check_steppable(network, builder.wiring)
        return Capture(
            network, partial(runs.by_step, on_run), [each.shape for each in outputs.values()], aliases=self._aliases()
        )
