"""What the commands print about runs."""

import statistics
from datetime import datetime

import pytest

from steptrain.cli import formatting
from steptrain.client import Run, comparison, display
from steptrain.control.verbs import open_run
from steptrain.runs import catalog, exactness
from steptrain.search import repeats
from steptrain.search.board import Trial
from steptrain.spec import parse_spec
from steptrain.views.runs import _varied, run_view
from tests.support.rig import Rig, raising, troubled
from tests.support.search_rig import SearchRig
from tests.views.test_curves import Validated


@pytest.mark.parametrize(
    ("step", "cause", "shown"),
    [
        ({"epochs": None}, None, "unchecked, since no resume has been compared"),
        ({"batches": 6}, None, "verified at 2 resumes"),
        ({"batches": 6}, "The [red]data differs.", "broken at batch 7. The [red]data differs."),
    ],
)
def test_the_verdict_is_printed(folder, step, cause, shown):
    rig = Rig(folder, {"step": step})
    rig.finish()
    if cause:
        exactness.record(rig.run, 7, cause)
    run = Run(None, rig.view().model_dump(mode="json"))
    for lines in (formatting.summary(run), formatting.details(run)):
        assert [" ".join(line.plain.split()) for line in lines if "exactness" in line.plain] == [f"exactness {shown}"]


def test_a_recipes_run_is_not_shown_with_the_default_model(folder):
    view = Rig(folder).view().model_dump(mode="json")

    def model_rows(spec):
        run = Run(None, view | {"spec": parse_spec(spec).model_dump(mode="json")})
        return [" ".join(words) for line in formatting.details(run) if (words := line.plain.split())[:1] == ["model"]]

    assert model_rows({}) == ["model {name: cnn}"]
    assert model_rows({"recipe": "a.py:A"}) == []
    assert model_rows({"recipe": "a.py:A", "model": {"weights": "w"}}) == ["model {weights: w}"]
    assert model_rows({"recipe": "a.py:A", "model": "mlp"}) == ["model {name: mlp}"]


def shown(rig):
    return Run(None, rig.view().model_dump(mode="json"))


def plain(lines):
    return [" ".join(line.plain.split()) for line in lines]


def test_runs_are_listed_and_compared_with_their_own_metrics(folder):
    rigs = [Rig(folder, {"monitor": metric}, Validated, run_id=metric) for metric in ("f1", "accuracy")]
    f1, accuracy = (rig.finish()[0].best.value for rig in rigs)
    _, first, second = plain(formatting.run_table([*map(shown, rigs)]))
    assert f"{f1:.4f} validation f1" in first and f"{accuracy:.2%} validation accuracy" in second
    lines = plain(formatting.comparison(comparison.compare([shown(rig).to_json() for rig in rigs])))
    assert lines[:4] == ["SETTING f1 accuracy", "monitor.metric f1 accuracy", "", "RESULT f1 accuracy"]
    assert f"best validation f1 {f1:.4f} -" in lines


def test_a_search_is_compared_by_its_winners_settings_and_a_stopped_trial_as_stopped(folder):
    space = {"optimizer.lr": {"type": "log", "minval": -4, "maxval": -1}}
    search = {"searcher": "adaptive_asha", "max_trials": 4, "bracket_rungs": [2], "space": space}
    rig = SearchRig(folder, {"batches": 12, "search": search}, Validated)
    rig.drive()
    run = shown(rig).to_json()
    winner = next(trial for trial in run["trials"] if trial["id"] == run["result"]["best_trial"])
    stopped = next(trial for trial in run["trials"] if trial["status"] == "stopped")
    trial = run_view(rig.settings, record := catalog.get(folder, stopped["id"]), open_run(rig.settings, record)[1])
    compared = comparison.compare([run, trial.model_dump(mode="json")])
    assert compared["status"] == ["completed", "stopped"]
    rates = [each["hyperparameters"]["optimizer.lr"] for each in (winner, stopped)]
    assert compared["settings"]["optimizer.lr"] == rates


def test_a_search_is_compared_by_the_keys_that_its_short_forms_stand_for(folder):
    search = {"searcher": "grid", "space": {"schedule": {"type": "categorical", "vals": ["cosine", "constant"]}}}
    rig = SearchRig(folder, {"batches": 2, "schedule": "step", "search": search}, Validated)
    rig.drive()
    run = shown(rig).to_json()
    winner = next(trial for trial in run["trials"] if trial["id"] == run["result"]["best_trial"])
    settings = comparison.compare([run, shown(Rig(folder, run_id="plain")).to_json()])["settings"]
    assert settings["schedule.name"] == [winner["hyperparameters"]["schedule"], None] and "schedule" not in settings
    undecided = rig.view().model_copy(update={"result": None})
    assert _varied(undecided, undecided.trials) == {"schedule.name": "searched"}


def test_show_and_list_give_a_search_the_same_best_value(folder):
    rig = SearchRig(folder, {"epochs": 1, "search": {"searcher": "single", "space": {"seed": 1}}}, Validated)
    rig.drive()
    search = shown(rig).to_json()
    search["result"]["best"]["value"] = 0.001  # as if an earlier epoch had been better than the last
    run, last = Run(None, search), f"{search['trials'][0]['metric']:.4f}"
    assert f"best validation loss {last}, by each trial's last value" in plain(formatting.details(run))
    assert f"{last} validation loss" in plain(formatting.run_table([run]))[1]


def test_a_point_that_was_drawn_twice_is_no_repeat():
    search = parse_spec({"search": {"searcher": "random", "max_trials": 3, "space": {"seed": 1}}}).searching
    trials = [
        Trial(number=number, point=[], hyperparameters={"seed": seed}, bracket=0, state="completed", metrics=[seed])
        for number, seed in enumerate((1, 1, 4), 1)
    ]
    (setting,) = repeats.of(search, trials).settings
    assert (setting.trials, setting.mean) == (2, 2.5)


def test_one_checkpoint_is_the_best(folder):
    rig = Rig(folder, {"monitor": "loss"}, Validated)
    rig.finish()
    kept = [each.model_dump() for each in rig.checkpoints()]
    assert [each["kind"] for each in kept].count("best") > 1
    assert " ".join(plain(formatting.checkpoint_table(kept))).count("best") == 1


def test_a_search_over_seeds_gives_each_settings_mean_and_spread_and_a_failures_whole_cause(folder):
    cause = "the " + "very " * 30 + "end"
    space = {"optimizer.lr": [0.001, 0.05], "seed": [1, 2, 3]}
    search = {"searcher": "grid", "space": {key: {"type": "categorical", "vals": vals} for key, vals in space.items()}}
    recipe = troubled(dict.fromkeys((1, 2), raising(ValueError(cause))), Validated)
    rig = SearchRig(folder, {"epochs": 1, "search": search}, recipe)
    rig.drive()
    run = shown(rig)
    values = [trial["metric"] for trial in run.trials[3:]]
    figures = " ".join(f"{figure(values):.4f}" for figure in (statistics.mean, statistics.stdev, min, max))
    lines = plain(formatting.trials(run))
    assert lines[-3] == f"0.05 3 {figures}" and lines[-2].startswith("0.001 2 of 3 ")
    assert any(line.endswith(cause) for line in lines)
    assert any("luckiest" in warning for warning in run.warnings)


def test_progress_names_no_step_before_the_first_and_says_when_features_are_computed(folder):
    run = shown(Rig(folder)).to_json()
    run["progress"] |= {"batches_total": 15}
    assert display.describe(run).split() == ["0%", "epoch", "1/3"]
    run["progress"] |= {"features_done": 0.25}
    assert display.describe(run) == "computing the frozen layers' features: 25%"


def test_a_run_with_no_step_at_work_says_what_it_waits_for(folder):
    waiting = {"reason": "slot", "since": datetime(2030, 1, 2, 3, 4, 5).astimezone().isoformat(), "message": "No slot."}
    run = Run(None, shown(Rig(folder)).to_json() | {"waiting": waiting})
    assert "progress No slot. Since 2030-01-02 03:04:05." in plain(formatting.details(run))
    listed = plain(formatting.run_table([run, Run(None, run.to_json() | {"waiting": None})]))
    assert ["pending (waiting)" in line for line in listed[1:]] == [True, False]
    lost = Run(None, run.to_json() | {"waiting": waiting | {"reason": "unknown"}})
    assert ["steptrain resume" in " ".join(plain(formatting.details(each))) for each in (run, lost)] == [False, True]
