"""The searchers' rules: how trials are laid out in brackets, which points they try, and the work to expect.

All of it follows from the spec, the trials' numbers and the results so far.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from steptrain.runs.records import Record
from steptrain.spec import Spec
from steptrain.spec.space import Dimension, SearchSpec, Space, uniform

Point = list[float]
Seen = Sequence[tuple[Point, float]]
"""Points with their losses: lower is better, and a failure is infinite."""

# TPE has nothing to learn from before it has seen this many.
_RANDOM_TRIALS = 8


@dataclass(frozen=True)
class Bracket:
    trials: int
    concurrent: int
    rungs: list[int]
    """The lengths at which its trials are compared. The last is the whole run."""


def brackets_of(spec: Spec) -> list[Bracket]:
    """Lay out the trials. Adaptive ASHA has several brackets, and any other searcher has one."""
    search = spec.searching
    if search.searcher != "adaptive_asha":
        return [Bracket(search.trial_count, search.wave_size, [spec.length])]
    counts = rung_counts(search, spec.length)
    trials = share_trials(search.trial_count, search.divisor, counts)
    concurrent = share_concurrency(search.wave_size, search.divisor, trials)
    lengths = [rung_lengths(count, spec.length, search.divisor) for count in counts]
    return [Bracket(*each) for each in zip(trials, concurrent, lengths, strict=True)]


def rung_counts(search: SearchSpec, length: int) -> list[int]:
    """Count the rungs of each bracket, largest first."""
    if search.bracket_rungs:
        return sorted(search.bracket_rungs, reverse=True)
    # By powers, since the logarithm of 243 to the base 3 comes out just under 5.
    room = min(length, search.trial_count)
    most = sum(search.divisor**exponent <= room for exponent in range(search.max_rungs))
    least = {"aggressive": most, "standard": (most - 1) // 2 + 1, "conservative": 1}[search.brackets]
    return list(range(most, least - 1, -1))[: search.trial_count]


def share_trials(total: int, divisor: float, rung_counts: list[int]) -> list[int]:
    """Divide the trials so that the brackets cost about the same."""
    weights = [Fraction(divisor) ** (count - 1) / count for count in rung_counts]
    shares = [max(1, math.floor(total * weight / sum(weights))) for weight in weights]
    shares[0] += max(0, total - sum(shares))
    while sum(shares) > total:  # the small brackets were rounded up to one
        shares[shares.index(max(shares))] -= 1
    return shares


def share_concurrency(total: int, divisor: float, trials: list[int]) -> list[int]:
    """Divide the concurrent trials among the brackets. A total of 0 sets no limit."""
    if total == 0:
        return [max(trials[-1], int(divisor))] * len(trials)
    each, spare = divmod(max(total, len(trials)), len(trials))
    return [each + (index < spare) for index in range(len(trials))]


def rung_lengths(count: int, length: int, divisor: float) -> list[int]:
    return [max(1, math.floor(length / divisor ** (count - 1 - index))) for index in range(count)]


def places(entries: int, divisor: float) -> int:
    """How many of a rung's entries are good enough to continue."""
    return max(1, math.floor(entries / divisor))


def propose(spec: Spec, space: Space, numbers: Sequence[int], seen: Seen = ()) -> list[Point]:
    searcher = spec.searching.searcher
    if searcher == "tpe" and numbers and len(seen) >= _RANDOM_TRIALS:
        return _by_tpe(space, int(uniform(spec.seed, numbers[0]) * 2**32), len(numbers), seen)
    return [space.on_grid(number - 1) if searcher == "grid" else space.drawn(spec.seed, number) for number in numbers]


def _by_tpe(space: Space, seed: int, count: int, seen: Seen) -> list[Point]:
    """Ask Optuna for points. The study is rebuilt for each wave, so a crash loses no state."""
    import optuna  # takes half a second

    def distribution(dimension: Dimension) -> optuna.distributions.BaseDistribution:
        if not dimension.is_range:
            return optuna.distributions.CategoricalDistribution(range(len(dimension.choices)))
        if dimension.type == "int":
            return optuna.distributions.IntDistribution(int(dimension.minval), int(dimension.maxval))
        return optuna.distributions.FloatDistribution(dimension.minval, dimension.maxval)

    distributions = {str(index): distribution(each) for index, each in enumerate(space.dimensions.values())}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # The constant liar keeps the trials of one wave apart.
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, constant_liar=True)
    study = optuna.create_study(sampler=sampler)
    for point, loss in seen:
        values = zip(distributions.items(), point, strict=True)
        params = {name: kind.to_external_repr(coordinate) for (name, kind), coordinate in values}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=loss))
    asked = [study.ask(distributions).params for _ in range(count)]
    return [[float(params[name]) for name in distributions] for params in asked]


class Ending(Record):
    trials: int
    length: int


class Forecast(Record):
    searcher: str
    trials: int
    concurrent_trials: int
    unit: str
    endings: list[Ending]
    """How many trials end at each length, shortest first."""
    total_work: int
    work_without_stopping: int


def forecast(spec: Spec) -> Forecast:
    search = spec.searching
    endings = Counter(_trial_lengths(spec))
    total = sum(length * trials for length, trials in endings.items())
    return Forecast(
        searcher=search.searcher,
        trials=search.trial_count,
        concurrent_trials=min(search.wave_size, search.trial_count),
        unit=spec.length_unit,
        endings=[Ending(trials=trials, length=length) for length, trials in sorted(endings.items())],
        total_work=total,
        work_without_stopping=search.trial_count * spec.length if search.searcher == "adaptive_asha" else total,
    )


def search_warnings(spec: Spec) -> Iterator[str]:
    """Yield warnings about a search that may not be what its author meant."""
    search = spec.searching
    yield from Space(search.space).warnings()
    if search.searcher == "adaptive_asha" and len(brackets_of(spec)[0].rungs) == 1:
        yield (
            f"ASHA has a single rung with {search.trial_count} trials of {spec.length} {spec.length_unit} and a "
            f"divisor of {search.divisor:g}, so it stops no trial early. Give more of both, or the length in batches."
        )


def _trial_lengths(spec: Spec) -> Iterator[int]:
    """Yield the length at which each trial is expected to end."""
    search = spec.searching
    if spec.space_sets_keys and spec.length_unit in search.space:  # the length is itself searched
        space = Space(search.space)
        for point in propose(spec, space, range(1, search.trial_count + 1)):
            yield round(space.values(point)[spec.length_unit] or spec.length)
        return
    for bracket in brackets_of(spec):
        arriving = bracket.trials
        for length in bracket.rungs[:-1]:
            passing = places(arriving, search.divisor)
            yield from [length] * (arriving - passing)
            arriving = passing
        yield from [spec.length] * arriving
