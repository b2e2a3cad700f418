"""What a check reports, as data. `codes/` has a type for each finding, and `pages/` its text."""

from vmend.report.finding import Effect, Fault, Finding, Remedy, Role, Severity, Typed
from vmend.report.report import RankWeights, Report, Verdict
from vmend.report.stage import Stage, StageState

__all__ = [
    "Effect",
    "Fault",
    "Finding",
    "RankWeights",
    "Remedy",
    "Report",
    "Role",
    "Severity",
    "Stage",
    "StageState",
    "Typed",
    "Verdict",
]
