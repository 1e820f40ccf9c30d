"""From a `--target` to a running device for each method."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from edgemp.bundle import Bundle
from edgemp.emit.firmware import Coverage
from edgemp.emit.headers import as_model, header_for
from edgemp.emit.targets import find_target
from edgemp.errors import EdgempError
from edgemp.harness import building, remote, serial_port
from edgemp.harness.desktop import NUMBA, Desktop
from edgemp.harness.device import Device, Firmware
from edgemp.harness.link import Link
from edgemp.methods import DEFAULT_SAMPLES, Method

Result = TypeVar("Result")
Start = Callable[[Method], AbstractContextManager[Device]]


@dataclass(frozen=True)
class Visit(Generic[Result]):
    results: dict[str, Result]
    too_large: dict[str, str]
    """Methods that do not fit the target, and by how much."""


def visit(
    bundle: Bundle,
    target: str,
    methods: Sequence[Method],
    coverage: Coverage,
    work: Callable[[Method, Device], Result],
    required: Sequence[str] = (),
) -> Visit[Result]:
    """Do `work` for each method. A serial board has only what was flashed, which must include `required`."""
    patience = _patience(bundle, methods)
    if target.startswith(serial_port.SCHEME):
        with serial_port.serial_channel(target) as channel:
            link = Link(channel, patience)
            held = _held_methods(bundle, link)
            _check_held(target, held, methods, required)
            flashed = [_as_flashed(each, held[each.name]) for each in methods if each.name in held]
            link.patience = _patience(bundle, flashed)
            return Visit({each.name: work(each, held[each.name]) for each in flashed}, {})

    start = _starter(bundle, target, coverage, patience)
    results, too_large = {}, {}
    for method in methods:
        try:
            with start(method) as device:
                results[method.name] = work(method, device)
        except building.DoesNotFitError as error:
            too_large[method.name] = str(error)
    if not results:
        raise building.DoesNotFitError(too_large[methods[0].name])
    return Visit(results, too_large)


def _starter(bundle: Bundle, name: str, coverage: Coverage, patience: float) -> Start:
    if name == NUMBA:
        return lambda method: nullcontext(Desktop(bundle, method))
    running: Callable[..., AbstractContextManager[Device]]
    if name.startswith(remote.SCHEME):
        board = remote.Board(name)
        target, running = board.target, board.running
    else:
        target = find_target(name, others=[NUMBA, "serial:PORT", "ssh://HOST"])
        target.require_programs()
        running = partial(building.running, target)
    return lambda method: running(as_model(header_for(bundle, method, target)), coverage, patience)


def _patience(bundle: Bundle, methods: Sequence[Method]) -> float:
    """Seconds for one request. The self-test on a slow board without an FPU needs the most."""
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
