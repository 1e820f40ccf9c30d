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
CONVOLUTION = (
    "convolutional and pooling layers are not supported, but for a kernel of 1 or one that covers its whole input."
    " Freeze the MLP that follows them."
)
CHANNEL_DROPOUT = "channel dropout (Dropout1d, 2d or 3d) has other mathematics. Train with nn.Dropout."
NOT_A_MOVE = f"its indices depend on the input, or it accumulates. To choose by a mask, use where. {LEAVE_IT_OUT}"
RANDOM = (
    "it draws random numbers that are no dropout mask, as sampling and concrete dropout do."
    " A mask keeps or zeroes each unit at a fixed rate. For a policy, freeze the mean action."
)
WHOLE_NUMBERS = "it rounds to whole numbers. Keep the model in floating point, as with floor or round."
AUTOGRAD = "it differentiates itself with autograd. Freeze the inner function, and `linearize` gives its Jacobian."
BRANCH = "it reads a value into Python, so its path may depend on the input. Keep forward() in tensor operations."
VARYING_SIZE = "the size of its result depends on the input. To choose by a mask, use where."
UNSUPPORTED = f"it is not among the layers that edgemp supports. {LEAVE_IT_OUT}"
QUANTISED = "the model is already quantised. Freeze the float model, then shrink the bundle with `edgemp quantize`."

# Matched against operations' names in PyTorch and in ONNX.
_KINDS = {
    "quantize|^qlinear|^qgemm|integer|nbits": QUANTISED,
    "lstm|gru|^rnn": "recurrent layers keep a state. Freeze the MLP after it, with the state as its input.",
    "^_?conv|pool": CONVOLUTION,
    "attention|transformer": "attention is not supported. Freeze the MLP that follows it.",
    "alpha_dropout": "AlphaDropout has other mathematics. Train with nn.Dropout.",
    "feature_dropout": CHANNEL_DROPOUT,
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
    """Another library's error in one line. TorchScript puts the cause last, after a traceback."""
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if "TorchScript" in lines[0] else lines[0]
    return f"{type(error).__name__}: {line[:300]}"
