"""Start a device for each method, wherever a `--target` says."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from edgemp.bundle import Bundle
from edgemp.emit.firmware import Coverage, Model
from edgemp.emit.headers import as_model, header_for
from edgemp.emit.targets import Kind, Target, parse_target
from edgemp.errors import EdgempError
from edgemp.harness import building, remote, serial_port
from edgemp.harness.desktop import Desktop
from edgemp.harness.device import Device, Firmware
from edgemp.harness.link import Link
from edgemp.methods import DEFAULT_SAMPLES, Method

Result = TypeVar("Result")
Running = Callable[[Model, Coverage, float], AbstractContextManager[Device]]


@dataclass(frozen=True)
class Visit(Generic[Result]):
    results: dict[str, Result]
    too_large: dict[str, str]
    """For each method that does not fit the target, a sentence says by how much."""
    refused: dict[str, str]
    """For each method that the bundle cannot run on any target, a sentence says why."""


def processor_for(name: str) -> Target:
    """Return a target for which images can be built, and refuse any other. A board behind ssh is asked what it is."""
    target = parse_target(name, [Kind.SSH])
    if not isinstance(target, Target):
        return remote.Board(name).target
    target.require_programs()
    return target


def visit(
    bundle: Bundle,
    name: str,
    methods: Sequence[Method],
    coverage: Coverage,
    work: Callable[[Method, Device], Result],
    required: Sequence[str] = (),
    *,
    predict_only: bool = False,
) -> Visit[Result]:
    """Do `work` on the target `name`, for each of the methods that it can run.

    It is an error if the bundle refuses a `required` method, or if a serial board was flashed without one.
    """
    target = parse_target(name, [Kind.NUMBA, Kind.SERIAL, Kind.SSH])
    refused = {method.name: reason for method in methods if (reason := bundle.refusal(method.name))}
    for method_name in required:
        if method_name in refused:
            raise EdgempError(refused[method_name])
    methods = [method for method in methods if method.name not in refused]
    if target == Kind.NUMBA:
        return Visit({method.name: work(method, Desktop(bundle, method)) for method in methods}, {}, refused)
    patience = _patience(bundle, methods)
    if target == Kind.SERIAL:
        with serial_port.serial_channel(name) as channel:
            link = Link(channel, patience)
            held = _held_methods(bundle, link)
            _check_held(name, held, methods, required)
            flashed = [_as_flashed(each, held[each.name]) for each in methods if each.name in held]
            link.patience = _patience(bundle, flashed)
            return Visit({each.name: work(each, held[each.name]) for each in flashed}, {}, refused)

    processor, running = _builder(name, target)
    results, too_large = {}, {}
    for method in methods:
        model = as_model(header_for(bundle, method, processor, predict_only=predict_only))
        try:
            with running(model, coverage, patience) as device:
                results[method.name] = work(method, device)
        except building.DoesNotFitError as error:
            too_large[method.name] = str(error)
    if not results:
        raise building.DoesNotFitError(too_large[methods[0].name])
    return Visit(results, too_large, refused)


def _builder(name: str, target: Target | Kind) -> tuple[Target, Running]:
    if isinstance(target, Target):
        target.require_programs()
        return target, partial(building.running, target)
    board = remote.Board(name)
    return board.target, board.running


def _patience(bundle: Bundle, methods: Sequence[Method]) -> float:
    """Return how many seconds one request may take. The self-test on a slow board without an FPU needs the most."""
    samples = max(DEFAULT_SAMPLES, *(method.samples for method in methods))
    return min(20 + bundle.network.multiply_adds * samples / 10_000, 900)


def _held_methods(bundle: Bundle, link: Link) -> dict[str, Firmware]:
    first = Firmware(link)
    devices = [first, *(Firmware(link, model) for model in range(1, min(first.description.models, 256)))]
    for device in devices:
        found = device.description
        if (found.sha256, found.inputs, found.outputs) != (bundle.sha256, bundle.inputs, bundle.outputs):
            raise EdgempError(
                f"The image on {link.channel.name} is stale: it was built from the bundle with hash "
                f"{found.sha256[:12]}, and this one has {bundle.sha256[:12]}. "
                "Run `edgemp emit --harness` again and flash the result."
            )
    return {device.description.method: device for device in devices}


def _as_flashed(method: Method, device: Firmware) -> Method:
    return replace(method, samples=device.description.samples) if method.traits.sampled else method


def _check_held(target: str, held: dict[str, Firmware], methods: Sequence[Method], required: Sequence[str]) -> None:
    wanted = [method.name for method in methods]
    if not held.keys() >= set(required) or not held.keys() & wanted:
        raise EdgempError(
            f"The image on {target} holds {', '.join(held)}, but not the method {', '.join(required or wanted)}. "
            "Run `edgemp emit --harness` without --method, which takes every method, and flash the result."
        )
