"""Whose fault a trial's failure is. Only its own may count against it, or bad luck would choose the winner."""

import re
from typing import Literal

from steptrain.errors import UnavailableError
from steptrain.runs import lifecycle
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder
from steptrain.steps.payloads import CRASHED

Blame = Literal["trial", "outage", "unclear", "shared"]
"""
trial:   its hyperparameters or its code. It ranks last, and the search goes on.
outage:  the store or a service was away. The trial starts again.
unclear: it was killed, hung or ran out of memory, which a busy machine causes as well as a trial that is too large.
shared:  every other trial would meet it too.
"""

_SHARED_CODES = {
    *("bad_setting", "bad_data", "forbidden", "damaged", "newer_format", "queue_timeout"),
    *("unknown_metric", "unsupported"),
}
# How torch reports a loader worker that was killed, and a GPU that has failed.
_OF_THE_MACHINE = re.compile(
    r"DataLoader worker \(pid.{1,80}(?:killed by signal: (?!Segm)|exited unexpectedly)"
    r"|CUDA error: (?:uncorrectable|unknown error|unspecified launch|.{0,40}busy or unavailable)"
)
# How a record without Transition.shared_fault, such as an earlier release wrote, shows the same.
_UNMARKED_FAULTS = ("ModuleNotFoundError in set-up", "ImportError in set-up", "SyntaxError in set-up")


def blame_for(failed: Transition) -> Blame:
    if failed.leg is None or failed.error is None:
        return "shared"
    error = failed.error
    if error.code == "gave_up" and failed.cause == UnavailableError.code:
        return "outage"
    shared = error.message.startswith(_UNMARKED_FAULTS) if failed.shared_fault is None else failed.shared_fault
    if shared or error.code in _SHARED_CODES or failed.leg.final:
        return "shared"
    if error.code == "out_of_memory" or (error.code == "gave_up" and failed.cause != CRASHED):
        return "unclear"
    if _OF_THE_MACHINE.search(error.message):
        return "unclear"
    return "trial"


def earlier_failures(run: RunFolder, failed: Transition) -> list[int]:
    """For each earlier failure at the same rung with the same blame, the search's generation at that time."""
    assert failed.leg is not None
    earlier = (run.read_intact(Transition, lifecycle.name_of(number)) for number in range(1, failed.number))
    return [
        each.leg.search_generation
        for each in earlier
        if each
        and each.error
        and each.leg
        and each.leg.rung == failed.leg.rung
        and blame_for(each) == blame_for(failed)
    ]
