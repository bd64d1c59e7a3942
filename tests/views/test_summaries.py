import contextlib

import pytest

from steptrain.control import verbs
from steptrain.views import summaries
from steptrain.views.summaries import Headline, Selection, Summary, SummaryProgress
from tests.support.rig import CountingStore, HookedStore, Killed, Rig


def statuses(rig):
    return {entry.summary.id: entry.summary.status for entry in summaries.read_overview(rig.settings).values()}


def test_the_overview_follows_a_run_from_start_to_deletion(store):
    rig = Rig(store, {"tags": {"team": "a"}}, run_id="one")
    assert statuses(rig) == {"one": "pending"}
    result, *_ = rig.finish()
    (entry,) = summaries.read_overview(rig.settings).values()
    assert (entry.live, entry.summary.fraction, entry.summary.tags) == (False, 1, {"team": "a"})
    assert entry.summary.best == Headline(metric="accuracy", value=result.accuracy, mode="max")
    rig.resume(epochs=4)
    assert statuses(rig) == {"one": "pending"}
    rig.delete()
    assert statuses(rig) == {}
    assert store.entries("changes/") == store.entries("overview/") == []


def test_a_run_between_steps_keeps_its_time_left(folder):
    rig = Rig(folder, {"step": {"epochs": 1}})
    rig.deliver("TrainActivity", rig.plan().train_payload())
    (entry,) = summaries.read_overview(rig.settings).values()
    assert entry.summary.progress.seconds_left is not None
    rig.pause()
    (entry,) = summaries.read_overview(rig.settings).values()
    assert entry.summary.progress.seconds_left is None


def test_store_calls_do_not_grow_with_the_runs(folder):
    store, costs = CountingStore(folder), []
    for count in (3, 30):
        rigs = [Rig(store) for _ in range(count)]
        summaries.read_overview(rigs[0].settings)
        verbs.cancel(rigs[0].settings, rigs[0].record)
        store.calls.clear()
        assert statuses(rigs[0])[rigs[0].record.id] == "cancelled"
        costs.append(store.calls.copy())
    assert costs[0] == costs[1]


@pytest.mark.parametrize("fatal", [1, 2, 3])
def test_no_crash_inside_a_transition_leaves_the_overview_wrong(folder, fatal):
    changes = []

    def read_then_die(verb, key):
        changes.append(key)
        statuses(rig)
        if len(changes) == fatal:
            raise Killed

    rig = Rig(folder, run_id="one")
    with contextlib.suppress(Killed):
        verbs.cancel(Rig(HookedStore(folder, read_then_die), record=rig.record).settings, rig.record)
    assert len(changes) == fatal
    assert statuses(rig) == {"one": rig.view().status}


def test_damage_to_the_overview_or_to_one_run_hides_no_other(folder):
    sound, damaged = Rig(folder, run_id="sound"), Rig(folder, run_id="damaged")
    folder.write(f"{damaged.run.prefix}transitions/00000001.json", b"{")
    folder.write("overview/runs.json", b"{")
    assert statuses(sound) == {"sound": "pending", "damaged": "failed"}


def summary(number, name, status="completed", owner=None, best=None, **tags):
    return Summary(
        id=f"r{number}",
        name=name,
        status=status,
        created_at=f"2030-01-0{number}",
        owner=owner,
        tags=tags,
        is_search=False,
        fraction=None,
        progress=SummaryProgress(),
        best=best and Headline(metric=best[0], value=best[1], mode="max" if "accuracy" in best[0] else "min"),
        error=None,
    )


RUNS = [
    summary(1, "Straße", owner="ops", best=("accuracy", 0.9), team="a"),
    summary(2, "cnn", "pending"),
    summary(3, "cnn", "running", best=("loss", 0.1), team="b"),
    summary(4, "mlp", "failed", owner="ops", best=("loss", 0.5)),
    summary(5, "cnn", best=("accuracy", 0.8)),
]


@pytest.mark.parametrize(
    ("query", "numbers"),
    [
        ({}, "54321"),
        ({"order": "asc", "offset": 1, "limit": 2}, "23"),
        ({"q": " STRASSE "}, "1"),
        ({"status": "running"}, "32"),
        ({"owner": "ops"}, "41"),
        ({"tag": "team"}, "31"),
        ({"tag": "team=b", "name": "cnn"}, "3"),
        ({"sort": "name", "order": "asc"}, "53241"),
        ({"sort": "best"}, "15342"),
        ({"sort": "best", "order": "asc"}, "43512"),
    ],
)
def test_runs_are_chosen_and_ordered(query, numbers):
    assert "".join(run.id[1] for run in Selection(**query).page_of(RUNS).runs) == numbers


def test_a_metrics_values_are_ranked_together_whatever_their_split():
    bests = [("accuracy", 0.5), ("validation accuracy", 0.1), ("training loss", 0.01), ("validation accuracy", 0.9)]
    runs = [summary(number, "a", best=best) for number, best in enumerate([*bests, ("validation loss", 2)], 1)]
    assert "".join(run.id[1] for run in Selection(sort="best").ordered(runs)) == "41253"


def test_a_page_counts_what_lies_beyond_it():
    page = Selection(limit=1, q="cnn").page_of(RUNS)
    assert (page.total, page.all, page.groups) == (3, 5, {"cnn": 3})
    assert (page.owners, page.tags) == (["ops"], ["team=a", "team=b"])
