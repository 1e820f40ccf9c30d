"""Every version of the file format, spelled out apart from the classes that hold its contents.

A bundle is always written in the newest version. In an older file, a key that it lacks takes the value that was
implied before the key came, and `migration` works out the rest.
docs/bundle.md says what the keys mean.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from edgemp.bundle import migration
from edgemp.bundle.archive import Document, digest
from edgemp.bundle.calibration import Calibration, MethodFit
from edgemp.bundle.guard import Distance, Guard
from edgemp.bundle.refinement import Basis, Correction, Refinement
from edgemp.errors import EdgempError
from edgemp.graph import layers
from edgemp.graph.dense import Weighted
from edgemp.graph.features import Reads
from edgemp.graph.layers import Node
from edgemp.graph.network import Network

NEWEST_VERSION = 3


@dataclass(frozen=True)
class Key:
    """This describes one key of a record, and the versions that have it."""

    since: int = 1
    implied: object = None
    """A file from before the key was added means this value."""
    holds: type | None = None
    """If the value is a record, this is its class."""
    each: type | None = None
    """If the value maps names, such as the methods', to records, this is their class."""
    words: Mapping[str, int] | None = None
    """If the value is one of a few words, this gives the version that brought each."""
    until: int = NEWEST_VERSION
    """This is the last version that has the key."""
    field: str | None = None
    """This attribute holds the value, where its name differs from the key's."""


@dataclass(frozen=True)
class Record:
    """This lists the keys under which one class is saved."""

    keys: Mapping[str, Key]
    since: int = 1


def _record(names: str = "", /, since: int = 1, **others: Key) -> Record:
    """`names` lists the plain keys that are as old as the record, with spaces between them."""
    return Record(dict.fromkeys(names.split(), Key(since)) | others, since)


def _words(*by_version: str) -> dict[str, int]:
    """The first text lists the words of version 1, the second those that version 2 added, and so on."""
    return {word: version for version, words in enumerate(by_version, 1) for word in words.split()}


ACTIVATIONS = _words(
    "relu leaky_relu elu clip exp tanh sigmoid softsign silu softplus gelu gelu_tanh", "mish sin cos abs square"
)
OPERATIONS = _words(
    "",
    "multiply maximum minimum expm1 reciprocal sqrt log log1p power sign floor round remainder atan2 greater equal"
    " where",
)

_WINDOWS = "size kernel stride dilation groups"
_OWN_RULE = Key(3, False)
_OLD_RANGE = {"input_low": Key(until=2), "input_high": Key(until=2)}
_QUANTIZED = {"levels": Key(2, field="values"), "steps": Key(2, field="scales")}
_SQUARES = dict.fromkeys(["squares_in", "squares_out", "square_scales"], Key(3))

LAYERS: dict[str, tuple[type[Node], Record]] = {
    "input": (layers.Input, _record("name size")),
    "state": (layers.State, _record("name size", since=3)),
    "recurrence": (layers.Recurrence, _record("name reverse every_step", since=3, cell=Key(3, holds=Network))),
    "dense": (layers.Dense, _record("name weight bias")),
    "rounded_dense": (layers.QuantizedDense, _record("name bias", since=2, **_QUANTIZED, **_SQUARES)),
    "scale": (layers.Scale, _record("name scale shift")),
    "dropout": (layers.Dropout, _record("name rate declared", channels=Key(3))),
    "convolution": (layers.Convolution, _record(f"name weight bias {_WINDOWS}", since=3)),
    "quantized_convolution": (layers.QuantizedConvolution, _record(f"name values scales bias {_WINDOWS}", since=3)),
    "pool": (layers.Pool, _record("name kind size windows dilation", since=3)),
    "gather": (layers.Gather, _record("name offsets fill", since=3)),
    "activation": (layers.Activation, _record("name parameters", kind=Key(words=ACTIVATIONS), own_rule=_OWN_RULE)),
    "layer_norm": (
        layers.LayerNorm,
        _record(
            "name gain shift epsilon", centred=Key(2, True), margin=Key(2, 0.0), floor=Key(2, 0.0), own_rule=_OWN_RULE
        ),
    ),
    "operation": (layers.Operation, _record("name constants constant_at", since=2, kind=Key(2, words=OPERATIONS))),
    "ensemble": (layers.Ensemble, _record("name", since=2)),
    "add": (layers.Add, _record("name", own_rule=_OWN_RULE)),
    "concat": (layers.Concat, _record("name")),
    "slice": (layers.Slice, _record("name start stop")),
    "softmax": (layers.Softmax, _record("name log")),
}

PARTS: dict[type, Record] = {
    Calibration: _record(
        "coverage variance_heads held_out",
        since=1,
        fits=Key(each=MethodFit),
        **dict.fromkeys(["correlation", "long_run_covariance", "temperature"], Key(3)),
        **_OLD_RANGE,
    ),
    Refinement: _record("held_out", since=2, corrections=Key(2, each=Correction), basis=Key(3, holds=Basis)),
    Basis: _record("directions readouts", since=3),
    Correction: _record(
        "floors bias by_share offset lowest highest",
        since=2,
        straight=Key(2, field="linear"),
        bent=Key(2, field="nonlinear"),
        reads=Key(3, holds=Reads),
        **_QUANTIZED,
    ),
    Reads: _record("units shares backward forward_variance", since=3),
    MethodFit: _record(
        "variance_scale noise_variance conformal_factor variance_limit",
        distance_scale=Key(2),
        monitor_limit=Key(2),
        head_scale=Key(3),
        startup_variance=Key(3),
    ),
    Guard: _record(
        "rows",
        since=2,
        held_out=Key(3),
        settling=Key(3, 0),
        **_OLD_RANGE,
        **dict.fromkeys(["inputs", "hidden", "plain_hidden"], Key(2, holds=Distance)),
    ),
    Distance: _record(
        "centre scale projection shift limit", since=2, steps=_QUANTIZED["steps"], layer=Key(3, 0), positions=Key(3, 1)
    ),
}

BUNDLE = _record(
    "name test_inputs test_outputs input_names output_names input_variance",
    network=Key(holds=Network),
    guard=Key(2, holds=Guard),
    calibration=Key(holds=Calibration),
    refinement=Key(2, holds=Refinement),
    input_range=Key(3),
    method=Key(3, "skew"),
    made_up_rows=Key(3, False),
    earlier_sha256=Key(3),
)


def written(bundle: object) -> Document:
    return Document(NEWEST_VERSION, _entry(BUNDLE, bundle))


def fields_of(document: Document) -> dict[str, Any]:
    """Read the arguments of the bundle in `document`."""
    fields = _Reader(document.version).record(BUNDLE, document.contents)
    if document.version < 3:
        fields = migration.from_version_2(fields) | {"earlier_sha256": digest(document)}
    return _built(BUNDLE, fields)


def _entry(record: Record, instance: object) -> dict[str, Any]:
    current = {name: key for name, key in record.keys.items() if key.until == NEWEST_VERSION}
    return {name: _written_value(key, getattr(instance, key.field or name)) for name, key in current.items()}


def _written_value(key: Key, value: Any) -> Any:
    if isinstance(value, Network):
        return _written_layers(value)
    if value is not None and key.holds:
        return _entry(PARTS[key.holds], value)
    if value is not None and key.each:
        return {name: _entry(PARTS[key.each], part) for name, part in value.items()}
    return value


def _written_layers(network: Network) -> list[dict[str, Any]]:
    operations = {kind: (operation, record) for operation, (kind, record) in LAYERS.items()}
    positions = {node: position for position, node in enumerate(network.nodes)}
    first_uses: dict[Hashable, int] = {}
    entries = []
    for node, position in positions.items():
        operation, record = operations[type(node)]
        entry = _entry(record, node)
        if isinstance(node, Weighted) and (first := first_uses.setdefault(node.weights_key, position)) != position:
            entry = {"name": node.name, "same_as": first}
        if node in network.updates:
            entry["next"] = positions[network.updates[node]]
        if node is network.output and node is not network.nodes[-1]:
            entry["is_output"] = True
        entries.append(entry | {"operation": operation, "sources": [positions[source] for source in node.sources]})
    return entries


def _built(record: Record, fields: dict[str, Any]) -> dict[str, Any]:
    """Turn the dictionaries among `fields` into their classes. That waits until a migration has seen them."""
    result = dict(fields)
    for name, key in record.keys.items():
        value = fields.get(name)
        if value is not None and key.holds and key.holds is not Network:
            result[name] = key.holds(**_built(PARTS[key.holds], value))
        elif value is not None and key.each:
            result[name] = {label: key.each(**_built(PARTS[key.each], part)) for label, part in value.items()}
    return result


@dataclass(frozen=True)
class _Reader:
    version: int

    def record(self, record: Record, entry: Mapping[str, Any]) -> dict[str, Any]:
        known = {name for name, key in record.keys.items() if max(record.since, key.since) <= self.version <= key.until}
        if unknown := entry.keys() - known:
            raise EdgempError(f"Format version {self.version} has no key {min(unknown)!r} there.")
        implied = {key.field or name: key.implied for name, key in record.keys.items() if key.since > record.since}
        return implied | {
            record.keys[name].field or name: self._value(record.keys[name], value) for name, value in entry.items()
        }

    def _value(self, key: Key, value: Any) -> Any:
        if key.holds is Network:
            return self._network(value)
        if value is not None and key.holds:
            return self.record(PARTS[key.holds], value)
        if value is not None and key.each:
            return {name: self.record(PARTS[key.each], part) for name, part in value.items()}
        if key.words and key.words.get(value, 1) > self.version:
            raise EdgempError(f"Format version {self.version} has no {value!r}.")
        return value

    def _network(self, entries: list[dict[str, Any]]) -> Network:
        if len(entries) > layers.MAX_NODES:
            raise EdgempError(f"It has more than {layers.MAX_NODES:,} layers.")
        nodes: dict[int, Node] = {}
        output, next_values = len(entries) - 1, {}
        for position, entry in enumerate(map(dict, entries)):
            kind, record = LAYERS[entry.pop("operation")]
            sources = tuple(nodes[source] for source in entry.pop("sources"))
            if entry.pop("is_output", False):
                output = position
            if kind is layers.State:
                next_values[position] = entry.pop("next")
            if "same_as" in entry:
                nodes[position] = replace(nodes[entry["same_as"]], name=entry["name"], sources=sources)
            else:
                nodes[position] = kind(sources=sources, **self.record(record, entry))
        return Network(nodes[output], {nodes[state]: nodes[update] for state, update in next_values.items()})
