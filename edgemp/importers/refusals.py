"""Why an operation cannot be frozen, and what to do about it."""

import re
from collections.abc import Collection

from edgemp.errors import EdgempError

LEAVE_IT_OUT = (
    "Move it out of the model, or choose an output that does not need it (output=, --output)."
    " That may be an inner layer, as layer:NAME; `edgemp inspect` lists them."
)
MIXES_ROWS = (
    "it mixes the rows of a batch, and each row is predicted alone."
    " Work along the last axis, and export BatchNorm in eval mode."
)
WEIGHT_DROPOUT = "dropout on weights or constants has other mathematics. Use dropout on the activations."
TRANSPOSED = f"transposed convolutions and unpooling are not supported. {LEAVE_IT_OUT}"
THREE_DIMENSIONS = f"3-D convolutions and pooling are not supported, only those along one or two axes. {LEAVE_IT_OUT}"
INTERPOLATION = f"resizing is supported only by nearest neighbours. {LEAVE_IT_OUT}"
NOT_A_MOVE = f"its indices depend on the input, or it accumulates. To choose by a mask, use where. {LEAVE_IT_OUT}"
RANDOM = (
    "it draws random numbers that are no dropout mask, as sampling and concrete dropout do."
    " A mask keeps or zeroes each unit at a fixed rate. For a policy, freeze the mean action."
)
WHOLE_NUMBERS = "it rounds to whole numbers. Keep the model in floating point, as with floor or round."
AUTOGRAD = "it differentiates itself with autograd. Freeze the inner function, and `linearize` gives its Jacobian."
BRANCH = "it reads a value into Python, so its path may depend on the input. Keep forward() in tensor operations."
LEAVES_PYTORCH = (
    "it hands values to NumPy or a list, where what is done with them cannot be followed."
    " Keep forward() in tensor operations, and do any logging outside it."
)
VARYING_SIZE = "the size of its result depends on the input. To choose by a mask, use where."
UNSUPPORTED = f"it is not among the layers that edgemp supports. {LEAVE_IT_OUT}"
ODD_USE = f"edgemp does not support it with these shapes or settings. {LEAVE_IT_OUT}"
ATTENTION = "attention is not supported. Freeze the layers that follow it."
QUANTISED = "the model is already quantised. Freeze the float model, then shrink the bundle with `edgemp quantize`."

# These patterns are matched against operations' names in PyTorch and in ONNX.
_KINDS = {
    "quantize|^qlinear|^qgemm|integer|nbits": QUANTISED,
    "conv_?transpose|unpool": TRANSPOSED,
    "upsample_.*(linear|cubic)": INTERPOLATION,
    "pool3d": THREE_DIMENSIONS,
    "attention|transformer": ATTENTION,
    "alpha_?dropout": "AlphaDropout has other mathematics. Train with nn.Dropout.",
    "^rand|bernoulli|multinomial": RANDOM,
    "^(nonzero|compress|unique)$": VARYING_SIZE,
    "^(if|loop|scan)$": "control flow is not supported. Export the model with fixed shapes and no branches.",
}


class Unsupported(Exception):
    """The operation at hand cannot be frozen. The front end knows where it sits, and says so with `refusal`."""


def known_reason(operation: str) -> str | None:
    return next((reason for kind, reason in _KINDS.items() if re.search(kind, operation.lower())), None)


def refusal(place: str, reason: object) -> EdgempError:
    return EdgempError(f"Cannot freeze {place}: {reason}")


def some(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:6])) or "nothing"
    return f"{shown} and {len(names) - 6} more" if len(names) > 6 else shown


def summary(error: BaseException) -> str:
    """Give the cause of an error from the user's code or from a library in one line, without Python's name for it."""
    if isinstance(error, KeyError):
        return f"it looks for {error}, which is not there"
    if isinstance(error, SystemExit):
        return "it ends the program"
    lines = str(error).strip().splitlines() or ["it gives no reason"]
    line = lines[-1] if "TorchScript" in lines[0] else lines[0]  # TorchScript puts the cause after a traceback.
    line = (re.findall("\x1b\\[1m([^\x1b\n]+)", str(error)) or [line])[-1]  # Keras puts it in bold, under a heading.
    return re.sub(r"\b\w+Error: ", "", line)[:300].rstrip(".")
