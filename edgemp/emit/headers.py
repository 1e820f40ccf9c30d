"""The header for a method and a target."""

from edgemp.bundle import Bundle
from edgemp.compiler.c.header import GENERIC, Header
from edgemp.compiler.instruction_sets import INSTRUCTION_SETS, host_instruction_set
from edgemp.emit.firmware import Model
from edgemp.emit.targets import Kind, Target, parse_target
from edgemp.errors import EdgempError
from edgemp.methods import Method
from edgemp.support.files import PathLike


def emit_target(name: PathLike) -> Target | None:
    """Return the target that a header is for, or None for `generic`."""
    target = parse_target(name, [Kind.GENERIC])
    return target if isinstance(target, Target) else None


def instruction_set_of(target: Target | None) -> str:
    if target is None:
        return GENERIC
    if target.instruction_set == "host":
        return host_instruction_set().name
    if target.instruction_set not in INSTRUCTION_SETS:
        raise EdgempError(
            f"The target {target.name} names the instruction set {target.instruction_set!r}. "
            f"Choose from {', '.join(INSTRUCTION_SETS)} and host."
        )
    return target.instruction_set


def header_for(
    bundle: Bundle,
    method: Method,
    target: Target | None,
    name: str | None = None,
    *,
    external_weights: bool = False,
    predict_only: bool = False,
) -> Header:
    return Header(
        bundle,
        method,
        instruction_set_of(target),
        name,
        external_weights=external_weights,
        predict_only=predict_only,
        target=target.identity if target else "",
    )


def as_model(header: Header) -> Model:
    samples = header.method.samples if header.method.traits.sampled else 0
    return Model(header.prefix, header.text, samples, header.workspace_bytes, tuple(header.signatures))
