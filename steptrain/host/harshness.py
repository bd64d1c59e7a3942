"""The harsh mode's settings, and its seeded choice of faults. It is for tests."""

import logging
import math
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from steptrain.errors import SettingError

SETTING = "STEPTRAIN_HARSH"

logger = logging.getLogger(__name__)


@dataclass
class Harshness:
    """Each fault's share of the activities or status calls, and the longest delay."""

    seed: int = 0
    lost: float = 0.05
    twice: float = 0.05
    late: float = 0.1
    errors: float = 0.05
    delay_seconds: float = 1.0
    _draws: Counter[str] = field(default_factory=Counter, init=False, repr=False)

    def chance(self, subject: str) -> random.Random:
        """The generator for a subject's next event. It does not depend on how other subjects' events interleave."""
        self._draws[subject] += 1
        return random.Random(f"{self.seed} {subject} {self._draws[subject]}")

    def delay(self, chance: random.Random) -> float:
        return chance.uniform(0.2, 1) * self.delay_seconds


def note(fault: str, subject: str) -> None:
    logger.info("Harsh mode: %s: %s", fault, subject)


def read_harshness(environ: Mapping[str, str]) -> Harshness | None:
    """Parse a setting such as `seed=3,lost=0.1`."""
    if not (text := environ.get(SETTING, "").strip()):
        return None
    harshness, names = Harshness(), [each.name for each in fields(Harshness) if each.init]
    for part in text.split(","):
        name, _, value = map(str.strip, part.partition("="))
        try:
            number = int(value) if name == "seed" else float(value)
        except ValueError:
            number = math.nan
        if name not in names or not 0 <= number <= {"seed": math.inf, "delay_seconds": 3600}.get(name, 1):
            raise SettingError(
                f"{SETTING} takes NAME=NUMBER, separated by commas, and not {part!r}. The names are "
                f"{', '.join(names)}, and a share is from 0 to 1",
                field=SETTING,
            )
        setattr(harshness, name, number)
    return harshness
