"""Put a donor's MTP head in place of one that is missing or broken."""

from vmend.checkpoint import Contents, Head
from vmend.repair.edited import EditedCheckpoint
from vmend.repair.edits.edit import Edit, Job
from vmend.repair.head.graft import graft_head
from vmend.repair.inputs import SOME_DONOR
from vmend.repair.result import Repair
from vmend.report import Finding, codes
from vmend.rules.subject import Subject

# Findings that a donor's head cures, if they concern only the head's tensors.
_OF_BROKEN_TENSORS = (
    *(
        codes.WeightsMissing,
        codes.ShapeMismatch,
        codes.UnexpectedTensor,
        codes.ScaleMissing,
        codes.BadScale,
        codes.BadWeights,
    ),
    *(codes.ShardMissing, codes.ShardTruncated, codes.DuplicateTensor),
)


def is_broken_head(finding: Finding, head: Head | None) -> bool:
    if head is None or finding.severity != "error" or not isinstance(finding, _OF_BROKEN_TENSORS):
        return False
    return bool(finding.tensors) and all(map(head.owns, finding.tensors))


def _applies(finding: Finding, files: Contents, subject: Subject) -> bool:
    absent = (
        isinstance(finding, codes.HeadMissing | codes.HeadIncomplete) and finding.fault != "flag"
    )
    return absent or is_broken_head(finding, files.head)


def _make(edited: EditedCheckpoint, job: Job) -> tuple[EditedCheckpoint, Repair]:
    assert job.donor is not None
    return graft_head(edited, job.donor)


EDIT = Edit(
    "graft-head",
    f"graft the base model's head; put its folder or Hub id for {SOME_DONOR}",
    _applies,
    _make,
    needs_donor=True,
)
