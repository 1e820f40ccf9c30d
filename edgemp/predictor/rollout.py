"""Predict many steps ahead, with a model whose outputs are its own next inputs."""

import re
from typing import Any

import numpy as np

from edgemp.bundle import Bundle
from edgemp.compiler.numba.jit import address_of
from edgemp.compiler.numba.kernels import Kernels
from edgemp.compiler.numba.rollout import rollout_kernel
from edgemp.errors import EdgempError
from edgemp.logs.columns import Header, by_name
from edgemp.methods import Method
from edgemp.predictor.batches import Batches, Statuses
from edgemp.predictor.sensor_noise import checked_covariances
from edgemp.support.arrays import Float32, as_float32

_NEXT_OR_CHANGE = re.compile(r"(?i)^(next|new|delta|d)|(next|new|delta)$")
"""An output is often named after its input, with one of these added."""


class Rollout:
    """`Predictor.rollout` describes the call."""

    def __init__(self, bundle: Bundle, method: Method, kernels: Kernels, batches: Batches) -> None:
        _check_feedback(bundle)
        self._bundle, self._batches = bundle, batches
        calibration = bundle.calibration if bundle.variance_fit(method.name) else None
        long_run_covariance = calibration.long_run_covariance if calibration else None
        if calibration and (long_run_covariance is None or calibration.variance_heads):
            raise EdgempError(
                "A rollout needs to know how the errors of every output persist, and this calibration does not say."
                " Calibrate the bundle again, on runs in their order, with a true value for each output and row."
            )
        noise = np.zeros(bundle.inputs, np.float32) if bundle.input_variance is None else bundle.input_variance
        # Only a backward sweep takes correlated inputs exactly, and a calibration was fitted without any.
        spreads_inputs = method.traits.correlated and calibration is None
        linearize = address_of(kernels.covariance_entry.code, kernels.covariance_rows)
        self._model, self._kernel = (linearize, spreads_inputs, noise, long_run_covariance), rollout_kernel()

    def __call__(
        self, start: Any, controls: Any, delta: bool, start_covariance: Any
    ) -> tuple[Float32, Float32, Statuses]:
        d, k, names = self._bundle.inputs, self._bundle.outputs, self._bundle.input_names
        starts = as_float32(by_name(start, names and names[:k], "start"), "start")
        plans = as_float32(by_name(controls, names and names[k:], "controls"), "controls")
        if starts.ndim not in (1, 2) or starts.shape[-1] != k:
            raise EdgempError(f"start has shape {starts.shape}, but needs ({k},) or (n, {k}).")
        if plans.ndim not in (2, 3) or plans.shape[-1] != d - k:
            raise EdgempError(f"controls has shape {plans.shape}, but needs (steps, {d - k}) or (n, steps, {d - k}).")
        if np.ndim(delta) or delta not in (True, False):
            raise EdgempError("delta must be True or False. Give a covariance as start_covariance.")
        counts = {*starts.shape[:-1], *plans.shape[:-2]}
        if len(counts) > 1:
            raise EdgempError(f"start has {len(starts)} rows, but controls has {len(plans)} sequences.")
        n, steps = max(counts, default=1), plans.shape[-2]
        start_covariances = np.zeros((1, k, k), np.float32)
        if start_covariance is not None:
            start_covariances = checked_covariances(start_covariance, "start_covariance", n, k)
        plans = np.ascontiguousarray(np.broadcast_to(plans, (n, steps, d - k)))
        given = plans, starts.reshape(-1, k), start_covariances
        means, covariances = np.empty((n, steps, k), np.float32), np.empty((n, steps, k, k), np.float32)
        statuses = np.zeros((n, steps), np.int32)

        def kernel(*arguments: Any) -> Any:
            # Each thread has its own.
            scratch = [np.zeros(shape, np.float32) for shape in ((d,), (d, d), (k, d), (3, k, k))]
            return self._kernel(*arguments, np.float32(delta), *self._model, *scratch)

        self._batches.share_linearizing(kernel, (*given, means, covariances, statuses), calls=max(steps, 1))
        return (means, covariances, statuses) if counts else (means[0], covariances[0], statuses[0])


def _check_feedback(bundle: Bundle) -> None:
    d, k, inputs, outputs = bundle.inputs, bundle.outputs, bundle.input_names, bundle.output_names
    needed = "A rollout feeds the outputs back as the first inputs"
    if k > d:
        raise EdgempError(f"{needed}, but this model has {k} outputs and only {d} inputs.")
    if not inputs or not outputs:
        return
    header = Header(inputs)
    for place, name in enumerate(outputs):
        places = header.named(name) or header.named(_NEXT_OR_CHANGE.sub("", name, count=1))
        if places and place not in places:
            raise EdgempError(
                f"{needed}, but the outputs are {list(outputs)} and the inputs {list(inputs)}."
                " Wrap the model so that both start with the state, in one order."
            )
