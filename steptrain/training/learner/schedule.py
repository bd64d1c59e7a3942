"""The learning rate as a function of the position, so a schedule has no state to lose or to save late."""

import math

from steptrain.spec.schema import ScheduleSpec
from steptrain.training.cursor import Cursor

# The defaults of torch's OneCycleLR.
_RISING_SHARE = 0.3
_START_DIVISOR = 25
_END_DIVISOR = 1e4


def learning_rate(schedule: ScheduleSpec, peak: float, cursor: Cursor, per_epoch: int, total: int) -> float:
    """The rate for the batch that follows `cursor`, of `total` batches in all."""
    warmup = round((schedule.warmup_epochs or 0) * per_epoch)
    if schedule.name == "one-cycle":
        top = (_RISING_SHARE * total if schedule.warmup_epochs is None else min(warmup, total)) - 1
        start = peak / _START_DIVISOR
        if cursor.batch <= top and top > 0:
            return _cosine(start, peak, cursor.batch / top)
        top = max(top, 0)
        return _cosine(peak, start / _END_DIVISOR, (cursor.batch - top) / max(total - 1 - top, 1))
    if cursor.batch < warmup:
        return peak * (cursor.batch + 1) / warmup
    if schedule.name == "cosine":
        return _cosine(peak, schedule.min_lr, (cursor.batch - warmup) / max(total - warmup, 1))
    if schedule.name == "plateau":
        return max(peak * schedule.gamma**cursor.plateaus, min(schedule.min_lr, peak))
    if schedule.name == "step":
        if schedule.milestones:
            return peak * schedule.gamma ** sum(cursor.epoch >= epoch for epoch in schedule.milestones)
        return peak * schedule.gamma ** (cursor.epoch // (schedule.every_epochs or 1))
    return peak


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) / 2 * (1 + math.cos(math.pi * min(share, 1)))
