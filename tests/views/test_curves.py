from hypothesis import given
from hypothesis import strategies as st

from steptrain.runs import heartbeat
from steptrain.runs.checkpoints import RowList
from steptrain.views import curves
from steptrain.views.curves import trial_curves
from tests.support.desk import until
from tests.support.rig import Rig, Tiny, troubled
from tests.support.search_rig import SearchRig


class Validated(Tiny):
    def build_datasets(self):
        splits = super().build_datasets()
        return splits | {"validation": splits["test"]}


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=300), st.integers(4, 40))
def test_thinning_keeps_the_ends_the_extremes_and_the_order(values, points):
    curve = list(enumerate(values))
    kept = curves.thinned(curve, points)
    assert len(kept) <= points
    assert kept == sorted(set(kept) & set(curve))
    assert (kept[0], kept[-1]) == (curve[0], curve[-1])
    assert {min(values), max(values)} <= {value for _, value in kept}


def test_a_journal_gives_its_rows_from_any_start(folder):
    run, rows = Rig(folder).run, [{"n": number} for number in range(250)]
    committed = RowList().extended(run, rows)
    for start in (0, 1, 99, 100, 101, 200, 249, 250, 400):
        assert committed.read(run, start) == (rows[start:], [])


def test_a_cursor_gives_only_the_points_since(folder):
    rig = Rig(folder, {"epochs": 10}, Validated)
    rig.finish()
    first = curves.read(rig.run, rig.now, 0, 600)
    validated = {f"validation.{name}" for name in ("loss", "accuracy", "f1", "balanced_accuracy", "auc")}
    assert first.curves.keys() == {"loss", "epoch_loss", "lr", *validated}
    assert first.curves["epoch_loss"] == [(row["batch"], row["loss"]) for row in rig.metrics("epoch")]
    assert curves.read(rig.run, rig.now, first.cursor, 600).curves == {}

    rig.resume(epochs=12)
    rig.finish()
    later = curves.read(rig.run, rig.now, first.cursor, 600)
    assert ([batch for batch, _ in later.curves["epoch_loss"]], later.reset) == ([55, 60], False)
    beyond = curves.read(rig.run, rig.now, 1000, 600)
    assert (len(beyond.curves["epoch_loss"]), beyond.reset) == (12, True)


def test_points_show_before_a_checkpoint_holds_them(folder):
    seen = []

    def look(*_):
        until(lambda: heartbeat.read(rig.run).rows)
        seen.append(curves.read(rig.run, rig.now, 0, 600))

    rig = Rig(folder, recipe=troubled({7: look}))
    rig.finish()
    done = curves.read(rig.run, rig.now, 0, 600)
    assert (seen[0].curves, done.live) == ({}, {})
    assert seen[0].live["epoch_loss"] == done.curves["epoch_loss"][:1]


def test_each_trials_curve_ends_where_the_search_stopped_it(folder):
    space = {"optimizer.lr": {"type": "log", "minval": -4, "maxval": -1}}
    search = {"searcher": "adaptive_asha", "max_trials": 6, "divisor": 2, "keep_best": 1, "space": space}
    rig = SearchRig(folder, {"epochs": 4, "search": search}, Validated)
    rig.drive()
    trials = rig.view().trials
    found = trial_curves(folder, rig.record, [*range(1, 8)], 50)
    assert len({trial.batches for trial in trials}) > 1
    assert [found.curves[trial.number][-1] for trial in trials] == [(trial.batches, trial.metric) for trial in trials]
    assert (found.curves[7], found.metric, found.mode) == ([], "loss", "min")
