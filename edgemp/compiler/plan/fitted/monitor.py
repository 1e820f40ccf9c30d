"""Plan the monitor's entry point, which needs no workspace."""

from edgemp.bundle import Bundle
from edgemp.bundle.calibration import GREATEST_SURPRISE, MONITOR_MEMORY
from edgemp.compiler.language import ir
from edgemp.compiler.language.ir import Type
from edgemp.compiler.plan.builder import PlanBuilder, callers_array
from edgemp.rules.fitted.monitor import update_monitor


def monitor(builder: PlanBuilder, bundle: Bundle, method: str) -> ir.Function | None:
    if bundle.calibration is None or (limit := bundle.monitor_limit(method)) is None:
        return None
    predicted = bundle.calibration.predicted
    arrays = [
        callers_array("excess", Type.OUT, 1),
        callers_array("mean", Type.IN, bundle.outputs),
        callers_array("variance", Type.IN, bundle.outputs),
        callers_array("measured", Type.IN, len(predicted)),
    ]
    listed = builder.constant("predicted_outputs", predicted) if len(predicted) < bundle.outputs else None
    settings = MONITOR_MEMORY, GREATEST_SURPRISE, builder.constant("monitor_limit", limit)
    builder.check(update_monitor, len(predicted), listed, *settings, *arrays)
    return builder.entry_point("monitor", arrays)
