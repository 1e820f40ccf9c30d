"""Every version of the file format, spelled out apart from the classes that hold its contents.

A version only adds. Reading an older file migrates it: a key that it lacks takes the value that was implied before the
key came. Writing leaves such values out again, so a bundle gets the lowest version that holds it, and keeps its hash.
docs/bundle.md says what the keys mean.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgemp.bundle.archive import Document
from edgemp.bundle.calibration import Calibration, MethodFit
from edgemp.bundle.guard import Distance, Guard
from edgemp.bundle.refinement import Correction, Refinement
from edgemp.errors import EdgempError
from edgemp.graph import layers
from edgemp.graph.layers import Node
from edgemp.graph.network import Network

NEWEST_VERSION = 2


@dataclass(frozen=True)
class Key:
    since: int = 1
    implied: object = None
    """For a key that came after its record: the value that files without it mean."""
    holds: type | None = None
    """The class of a record, if the value is one."""
    each: type | None = None
    """The same for a value that maps names, such as the methods', to records."""
    words: Mapping[str, int] | None = None
    """For a value that is one of a few words: the version that brought each."""


@dataclass(frozen=True)
class Record:
    keys: Mapping[str, Key]
    since: int = 1


def _record(names: str = "", /, since: int = 1, **others: Key) -> Record:
    return Record(dict.fromkeys(names.split(), Key(since)) | others, since)


def _words(*by_version: str) -> dict[str, int]:
    return {word: version for version, words in enumerate(by_version, 1) for word in words.split()}


ACTIVATIONS = _words(
    "relu leaky_relu elu clip exp tanh sigmoid softsign silu softplus gelu gelu_tanh", "mish sin cos abs square"
)
OPERATIONS = _words(
    "",
    "multiply maximum minimum expm1 reciprocal sqrt log log1p power sign floor round remainder atan2 greater equal"
    " where",
)

LAYERS: dict[str, tuple[type[Node], Record]] = {
    "input": (layers.Input, _record("name size")),
    "dense": (layers.Dense, _record("name weight bias")),
    "rounded_dense": (layers.RoundedDense, _record("name levels steps bias", since=2)),
    "scale": (layers.Scale, _record("name scale shift")),
    "dropout": (layers.Dropout, _record("name rate declared")),
    "activation": (layers.Activation, _record("name parameters", kind=Key(words=ACTIVATIONS))),
    "layer_norm": (
        layers.LayerNorm,
        _record("name gain shift epsilon", centred=Key(2, True), margin=Key(2, 0.0), floor=Key(2, 0.0)),
    ),
    "operation": (layers.Operation, _record("name constants constant_at", since=2, kind=Key(2, words=OPERATIONS))),
    "ensemble": (layers.Ensemble, _record("name", since=2)),
    "add": (layers.Add, _record("name")),
    "concat": (layers.Concat, _record("name")),
    "slice": (layers.Slice, _record("name start stop")),
    "softmax": (layers.Softmax, _record("name log")),
}

PARTS: dict[type, Record] = {
    Calibration: _record("coverage input_low input_high variance_heads held_out", fits=Key(each=MethodFit)),
    Refinement: _record("held_out", since=2, corrections=Key(2, each=Correction)),
    Correction: _record("floors levels steps bias straight bent by_share offset lowest highest", since=2),
    MethodFit: _record(
        "variance_scale noise_variance conformal_factor variance_limit", distance_scale=Key(2), monitor_limit=Key(2)
    ),
    Guard: _record(
        "rows input_low input_high",
        since=2,
        **dict.fromkeys(["inputs", "hidden", "plain_hidden"], Key(2, holds=Distance)),
    ),
    Distance: _record("centre scale projection shift limit steps", since=2),
}

BUNDLE = _record(
    "name test_inputs test_outputs input_names output_names input_variance",
    network=Key(holds=Network),
    guard=Key(2, holds=Guard),
    calibration=Key(holds=Calibration),
    refinement=Key(2, holds=Refinement),
)


def written(bundle: object) -> Document:
    writer = _Writer()
    contents = writer.record(BUNDLE, bundle)
    return Document(writer.version, contents)


def fields_of(document: Document) -> dict[str, Any]:
    """The arguments of the bundle in `document`, migrated from its version."""
    return _Reader(document.version).record(BUNDLE, document.contents)


class _Writer:
    def __init__(self) -> None:
        self.version = 1
        """The lowest that holds everything written so far."""

    def record(self, record: Record, instance: object) -> dict[str, Any]:
        entry = {}
        for name, key in record.keys.items():
            value = getattr(instance, name)
            if key.since > record.since and type(value) is type(key.implied) and value == key.implied:
                continue
            self.version = max(self.version, record.since, key.since, key.words[value] if key.words else 1)
            entry[name] = self._value(key, value)
        return entry

    def _value(self, key: Key, value: Any) -> Any:
        if isinstance(value, Network):
            return self._layers(value)
        if value is not None and key.holds:
            return self.record(PARTS[key.holds], value)
        if value is not None and key.each:
            return {name: self.record(PARTS[key.each], part) for name, part in value.items()}
        return value

    def _layers(self, network: Network) -> list[dict[str, Any]]:
        operations = {kind: (operation, record) for operation, (kind, record) in LAYERS.items()}
        positions = {node: position for position, node in enumerate(network.nodes)}
        if any(isinstance(part.source, layers.Softmax) for part in network.every(layers.Slice)):
            self.version = max(self.version, 2)
        entries = []
        for node in network.nodes:
            operation, record = operations[type(node)]
            sources = [positions[source] for source in node.sources]
            entries.append(self.record(record, node) | {"operation": operation, "sources": sources})
        return entries


@dataclass(frozen=True)
class _Reader:
    version: int

    def record(self, record: Record, entry: Mapping[str, Any]) -> dict[str, Any]:
        known = {name for name, key in record.keys.items() if max(record.since, key.since) <= self.version}
        if unknown := entry.keys() - known:
            raise EdgempError(f"Format version {self.version} has no key {min(unknown)!r} there.")
        implied = {name: key.implied for name, key in record.keys.items() if key.since > record.since}
        return implied | {name: self._value(record.keys[name], value) for name, value in entry.items()}

    def _value(self, key: Key, value: Any) -> Any:
        if key.holds is Network:
            return self._network(value)
        if value is not None and key.holds:
            return key.holds(**self.record(PARTS[key.holds], value))
        if value is not None and key.each:
            return {name: key.each(**self.record(PARTS[key.each], part)) for name, part in value.items()}
        if key.words and key.words.get(value, 1) > self.version:
            raise EdgempError(f"Format version {self.version} has no {value!r}.")
        return value

    def _network(self, entries: list[dict[str, Any]]) -> Network:
        if len(entries) > layers.MAX_NODES:
            raise EdgempError(f"It has more than {layers.MAX_NODES:,} layers.")
        nodes: dict[int, Node] = {}
        for position, entry in enumerate(map(dict, entries)):
            kind, record = LAYERS[entry.pop("operation")]
            sources = tuple(nodes[source] for source in entry.pop("sources"))
            nodes[position] = kind(sources=sources, **self.record(record, entry))
        return Network(nodes[len(nodes) - 1])
