"""How a search lays out its trials. Adaptive ASHA follows Determined's rules; any other searcher is one bracket."""

import math
from dataclasses import dataclass
from fractions import Fraction

from steptrain.spec import Spec
from steptrain.spec.space import SearchSpec


@dataclass(frozen=True)
class Bracket:
    trials: int
    concurrent: int
    rungs: list[int]
    """The lengths at which its trials are compared. The last is the whole run."""


def brackets_of(spec: Spec) -> list[Bracket]:
    search = spec.search
    assert search is not None
    if search.searcher != "adaptive_asha":
        return [Bracket(search.trial_count, search.wave_size, [spec.length])]
    counts = rung_counts(search, spec.length)
    trials = share_trials(search.trial_count, search.divisor, counts)
    concurrent = share_concurrency(search.wave_size, search.divisor, trials)
    lengths = [rung_lengths(count, spec.length, search.divisor) for count in counts]
    return [Bracket(*each) for each in zip(trials, concurrent, lengths, strict=True)]


def rung_counts(search: SearchSpec, length: int) -> list[int]:
    """For each bracket, the largest first."""
    if search.bracket_rungs:
        return sorted(search.bracket_rungs, reverse=True)
    # By powers, since the logarithm of 243 to the base 3 comes out just under 5.
    room = min(length, search.trial_count)
    most = sum(search.divisor**exponent <= room for exponent in range(search.max_rungs))
    least = {"aggressive": most, "standard": (most - 1) // 2 + 1, "conservative": 1}[search.brackets]
    return list(range(most, least - 1, -1))[: search.trial_count]


def share_trials(total: int, divisor: float, rung_counts: list[int]) -> list[int]:
    """So that the brackets cost about the same."""
    weights = [Fraction(divisor) ** (count - 1) / count for count in rung_counts]
    shares = [max(1, math.floor(total * weight / sum(weights))) for weight in weights]
    shares[0] += max(0, total - sum(shares))
    while sum(shares) > total:  # the small brackets were rounded up to one
        shares[shares.index(max(shares))] -= 1
    return shares


def share_concurrency(total: int, divisor: float, trials: list[int]) -> list[int]:
    """A total of 0 sets no limit."""
    if total == 0:
        return [max(trials[-1], int(divisor))] * len(trials)
    each, spare = divmod(max(total, len(trials)), len(trials))
    return [each + (index < spare) for index in range(len(trials))]


def rung_lengths(count: int, length: int, divisor: float) -> list[int]:
    return [max(1, math.floor(length / divisor ** (count - 1 - index))) for index in range(count)]


def places(entries: int, divisor: float) -> int:
    """How many of a rung's entries are good enough to go on."""
    return max(1, math.floor(entries / divisor))
