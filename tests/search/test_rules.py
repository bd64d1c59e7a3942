"""Grids, brackets and stops, against the values that Determined's own tests expect."""

from collections import Counter

import pytest

from steptrain.runs.lifecycle import Failure, RungReport
from steptrain.search import searchers
from steptrain.search.board import Board, next_board, ranked
from steptrain.search.searchers import forecast
from steptrain.spec import parse_spec
from steptrain.spec.space import Space

RATE = {"optimizer.lr": {"type": "log", "minval": -4, "maxval": -1}}


def grid(tree):
    space = Space(tree)
    return [space.values(space.on_grid(index)) for index in range(space.grid_size())]


@pytest.mark.parametrize(
    ("kind", "low", "high", "count", "expected"),
    [
        ("int", 0, 20, 3, [0, 10, 20]),
        ("int", 0, 10, 3, [0, 5, 10]),
        ("int", -4, -2, 3, [-4, -3, -2]),
        ("int", 7, 11, 2, [7, 11]),
        ("int", 0, 5, 3, [0, 3, 5]),
        ("int", -5, 0, 3, [-5, -3, 0]),
        ("int", 1, 3, 50, [1, 2, 3]),
        ("int", 0, 4, 1, [2]),
        ("double", 0.1, 0.5, 3, [0.1, 0.3, 0.5]),
        ("double", 0, 1, 1, [0.5]),
        ("log", 1, 2, 2, [10, 100]),
        ("log", -5, -3, 1, [0.0001]),
    ],
)
def test_a_range_on_a_grid(kind, low, high, count, expected):
    values = grid({"x": {"type": kind, "minval": low, "maxval": high, "count": count}})
    assert [each["x"] for each in values] == expected


def test_the_last_key_varies_fastest_and_constants_and_empty_maps_survive():
    choice = {"type": "categorical", "vals": [1, 2]}
    values = grid({"a": choice, "empty": {}, "list": [3], "const": {"type": "const", "val": 4}, "b": {"c": choice}})
    assert [(each["a"], each["b"]["c"]) for each in values] == [(1, 1), (1, 2), (2, 1), (2, 2)]
    assert values[0] == {"a": 1, "empty": {}, "list": [3], "const": 4, "b": {"c": 1}}


def test_random_draws_cover_their_ranges_evenly():
    space = Space({"n": {"type": "int", "minval": 1, "maxval": 3}, "lr": {"type": "log", "minval": -4, "maxval": -2}})
    draws = [space.values(space.drawn(0, number)) for number in range(3000)]
    assert Counter(each["n"] for each in draws) == pytest.approx({1: 1000, 2: 1000, 3: 1000}, abs=100)
    assert all(1e-4 <= each["lr"] <= 1e-2 for each in draws)
    assert sum(each["lr"] < 1e-3 for each in draws) == pytest.approx(1500, abs=100)
    assert space.drawn(0, 1) != space.drawn(1, 1)


@pytest.mark.parametrize(
    ("total", "divisor", "rungs", "expected"),
    [
        (20, 3, [3, 2, 1], [12, 5, 3]),
        (50, 3, [4, 3], [35, 15]),
        (50, 4, [3, 2], [37, 13]),
        (100, 4, [4, 3, 2], [70, 22, 8]),
    ],
)
def test_trials_are_shared_among_brackets(total, divisor, rungs, expected):
    assert searchers.share_trials(total, divisor, rungs) == expected


@pytest.mark.parametrize(
    ("total", "divisor", "trials", "expected"),
    [(0, 3, [9, 3, 1], [3, 3, 3]), (11, 3, [9, 3, 1], [4, 4, 3]), (0, 4, [40, 10], [10, 10])],
)
def test_concurrency_is_shared_among_brackets(total, divisor, trials, expected):
    assert searchers.share_concurrency(total, divisor, trials) == expected


def asha(length, trials, concurrent, divisor, **more):
    search = {"searcher": "adaptive_asha", "max_trials": trials, "max_concurrent_trials": concurrent, "space": RATE}
    return parse_spec({"batches": length, "search": search | {"divisor": divisor} | more})


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (asha(100, 10, 2, 4), [(2, 7, 1), (1, 3, 1)]),
        (asha(1000, 10, 5, 3, brackets="conservative"), [(3, 7, 2), (2, 2, 2), (1, 1, 1)]),
        (asha(243, 243, 1, 3, brackets="aggressive", max_rungs=9), [(6, 243, 1)]),
        (asha(1000, 1000, 1, 10, brackets="aggressive"), [(4, 1000, 1)]),
    ],
)
def test_brackets(spec, expected):
    assert [(len(each.rungs), each.trials, each.concurrent) for each in searchers.brackets_of(spec)] == expected


@pytest.mark.parametrize(
    ("count", "length", "divisor", "expected"),
    [(3, 9, 3, [1, 3, 9]), (4, 10, 2, [1, 2, 5, 10]), (1, 9, 3, [9]), (3, 900, 3, [100, 300, 900])],
)
def test_rungs(count, length, divisor, expected):
    assert searchers.rung_lengths(count, length, divisor) == expected


def play(spec, loss):
    """The final board, where `loss(trial)` gives each report's metric."""
    board, laid_out = Board(), searchers.brackets_of(spec)
    while not board.is_decided:
        reports = {
            trial.number: RungReport(metric=loss(trial), batches=laid_out[trial.bracket].rungs[len(trial.metrics)])
            for trial in board.running
        }
        board = next_board(spec, board, reports, dict.fromkeys(reports, 0))
    return board


@pytest.mark.parametrize(("second", "goes_on"), [(0.4, True), (0.5, True), (0.6, False), (None, False)])
def test_the_first_trial_goes_on_and_the_second_only_if_it_is_as_good(second, goes_on):
    board = play(asha(9, 2, 1, 3, bracket_rungs=[2]), lambda trial: [0.5, second][trial.number - 1])
    assert [trial.batches for trial in board.trials] == [9, 9 if goes_on else 3]


def test_where_each_trial_is_worse_than_the_last_only_the_first_is_trained_to_the_end():
    board = play(asha(900, 10, 3, 3, bracket_rungs=[3]), lambda trial: trial.number)
    assert [trial.batches for trial in board.trials] == [900] + [100] * 9


def test_the_plan():
    spec = asha(900, 10, 5, 3, max_rungs=10)
    assert [(each.rungs, each.trials, each.concurrent) for each in searchers.brackets_of(spec)] == [
        ([100, 300, 900], 7, 3),
        ([300, 900], 3, 2),
    ]
    plan = forecast(spec)
    assert [(each.trials, each.length) for each in plan.endings] == [(5, 100), (3, 300), (2, 900)]
    assert (plan.total_work, plan.work_without_stopping) == (3200, 9000)


def test_a_failed_trial_takes_the_last_place_at_its_rung():
    spec = asha(9, 6, 6, 3, bracket_rungs=[2])
    reports = {number: RungReport(metric=number, batches=3) for number in (2, 3, 4, 5, 6)}
    reports[1] = RungReport(error=Failure(code="diverged", message="the loss is nan"))
    board = next_board(spec, next_board(spec, Board(), {}, {}), reports, dict.fromkeys(reports, 0))
    assert [trial.state for trial in board.trials] == ["failed", "running", "running", "stopped", "stopped", "stopped"]
    assert ranked(spec, board.trials)[-1].number == 1


def test_tpe_homes_in_where_random_search_does_not_and_repeats_itself():
    space = RATE | {"batch_size": {"type": "int", "minval": 8, "maxval": 64}}
    space["optimizer.name"] = {"type": "categorical", "vals": ["adam", "sgd"]}

    def loss(trial):
        return None if trial.point[0] > -1.3 else abs(trial.point[0] + 3) + trial.point[2]

    def late_losses(searcher):
        board = play(parse_spec({"search": {"searcher": searcher, "max_trials": 60, "space": space}}), loss)
        return [9 if trial.metric is None else trial.metric for trial in board.trials[30:]]

    assert late_losses("tpe") == late_losses("tpe")
    assert sum(late_losses("tpe")) < sum(late_losses("random")) / 2
