"""What keeps a build from shipping, although it may fit the budget and agree with the source model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from edgemp.bundle import Bundle
from edgemp.fitting.guard_trial import MOST_FALSE_ALARMS, trial_record
from edgemp.fitting.misfits import MISFIT
from edgemp.trust.accuracy import OVERCONFIDENT, POOR_COVERAGE, TRUTH_IS_LATE, WORSE_THAN_A_CONSTANT
from edgemp.trust.findings import NOTHING_TO_JUDGE
from edgemp.trust.results import AuditReport
from edgemp.trust.screening import ScreenedLog

ERROR, CALIBRATION, VARIANCE, GUARD = "Error", "Calibration", "Variance", "Guard"
"""These are the subjects of the faults, and title their lines in the report."""

FAILED_TRIAL = "failed_trial"
SUBJECTS = {
    TRUTH_IS_LATE: ERROR,
    WORSE_THAN_A_CONSTANT: ERROR,
    MISFIT: ERROR,
    POOR_COVERAGE: CALIBRATION,
    OVERCONFIDENT: CALIBRATION,
    NOTHING_TO_JUDGE.kind: VARIANCE,
    FAILED_TRIAL: GUARD,
}
"""Each kind of fault has a subject. Most are kinds of the audit's findings."""

GuardTrial = Mapping[str, Any]
"""This holds a guard's `false_alarms`, the fraction `found` for each input, and a sentence for each of its `faults`."""


class Fault(NamedTuple):
    kind: str
    message: str
    """These sentences give the evidence and the remedy."""


def guard_trial(source: Bundle, build: Bundle, log: ScreenedLog, flagged: float | None) -> GuardTrial | None:
    """Combine the guard's trial of itself with `flagged`, the fraction of this log that the compiled build flags.

    A guard that came with the bundle may have been fitted to these very rows, so its own trial counts as well.
    """
    if build.guard is None or flagged is None:
        return None
    own = build.guard.held_out
    if source.guard is None and flagged <= MOST_FALSE_ALARMS:
        return own
    trial = trial_record(build, log, np.flatnonzero(log.kept), flagged)
    if own:
        trial["false_alarms"] = max(trial["false_alarms"], own["false_alarms"])
        trial["faults"] = own["faults"] or trial["faults"]
    return trial


def faults_of(source: Bundle, audit: AuditReport, trial: GuardTrial | None, misfit: Fault | None) -> list[Fault]:
    """`misfit` is the reason for which `calibrate` refused the log, if it did."""
    faults = [Fault(each.kind, each.message) for each in audit.findings if each.kind in SUBJECTS]
    if source.calibration and not (audit.accuracy or audit.classes):  # With no truth now, the earlier one counts.
        faults += [Fault(WORSE_THAN_A_CONSTANT, message) for message in source.calibration.faults]
    if misfit:
        # The build was then left uncalibrated, so its coverage says nothing.
        faults = [each for each in faults if SUBJECTS[each.kind] == ERROR]
        faults += [misfit] * all(each.kind != misfit.kind for each in faults)
    return faults + [Fault(FAILED_TRIAL, message) for message in (trial["faults"] if trial else ())]
