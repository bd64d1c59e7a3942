"""What a search is expected to do, before any trial has run."""

from collections import Counter
from collections.abc import Iterator

from steptrain.runs.records import Record
from steptrain.search.brackets import brackets_of, places
from steptrain.search.proposals import propose_blind
from steptrain.spec import Spec
from steptrain.spec.space import Space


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
    search = spec.search
    assert search is not None
    endings = _drawn_lengths(spec) if spec.length_unit in search.space and not spec.determined else _by_rung(spec)
    total = sum(length * trials for length, trials in endings.items())
    return Forecast(
        searcher=search.searcher,
        trials=search.trial_count,
        concurrent_trials=min(search.wave_size, search.trial_count),
        unit=spec.length_unit,
        endings=[Ending(trials=trials, length=length) for length, trials in sorted(endings.items()) if trials],
        total_work=total,
        work_without_stopping=search.trial_count * spec.length if search.searcher == "adaptive_asha" else total,
    )


def doubts(spec: Spec) -> Iterator[str]:
    """Warnings about a search that may not be what its author meant."""
    search = spec.search
    assert search is not None
    yield from Space(search.space).doubts()
    if search.searcher == "adaptive_asha" and len(brackets_of(spec)[0].rungs) == 1:
        yield (
            f"ASHA has a single rung with {search.trial_count} trials of {spec.length} {spec.length_unit} and a "
            f"divisor of {search.divisor:g}, so it stops no trial early. Give more of both, or the length in batches."
        )


def _by_rung(spec: Spec) -> Counter[int]:
    assert spec.search is not None
    endings = Counter[int]()
    for bracket in brackets_of(spec):
        arriving = bracket.trials
        for length in bracket.rungs[:-1]:
            passing = places(arriving, spec.search.divisor)
            endings[length] += arriving - passing
            arriving = passing
        endings[spec.length] += arriving
    return endings


def _drawn_lengths(spec: Spec) -> Counter[int]:
    """Where the length is itself searched."""
    assert spec.search is not None
    space = Space(spec.search.space)
    points = propose_blind(spec, space, range(1, spec.search.trial_count + 1))
    return Counter(round(space.values(point)[spec.length_unit] or spec.length) for point in points)
