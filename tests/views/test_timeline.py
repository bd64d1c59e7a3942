import pytest

from steptrain.errors import InputError
from steptrain.runs import heartbeat, logs
from steptrain.views import timeline
from tests.support.desk import until
from tests.support.rig import HookedStore, Killed, Rig, raising, troubled


def story(page):
    return [(event.kind, event.outcome, event.from_batch, event.to_batch) for event in page.events]


def await_heartbeat(rig, batch):
    until(lambda: heartbeat.read(rig.run).standing.position.batch == batch)


def test_an_undisturbed_run_shows_its_steps_and_its_evaluation(folder):
    rig = Rig(folder, {"step": {"epochs": 2}})
    rig.finish()
    page = timeline.read(rig.run)
    assert story(page) == [
        ("start", None, None, None),
        ("step", "finished", 0, 10),
        ("step", "finished", 10, 15),
        ("evaluation", "finished", None, None),
        ("complete", None, None, None),
    ]
    assert [event.step for event in page.events if event.kind == "step"] == [1, 2]
    assert (page.retries, page.repeated_batches) == (0, 0)
    assert page.environment["threads"] == 1
    assert {"python", "torch", "steptrain"} <= page.environment.keys()


@pytest.mark.parametrize("host_died", [False, True])
def test_a_killed_step_shows_as_lost_and_the_next_counts_the_batches_that_it_repeats(folder, host_died):
    dead = []

    def die(*_):
        await_heartbeat(rig, 7)
        dead.append(True)
        raise Killed

    def writes_nothing_once_dead(_verb, _key):
        if dead:
            raise Killed

    rig = Rig(folder, {"checkpoint": {"every_batches": 4}}, troubled({8: die}))
    with pytest.raises(Killed):
        rig.deliver("TrainActivity", rig.plan().train_payload(), HookedStore(folder, writes_nothing_once_dead))
    assert story(timeline.read(rig.run))[1] == ("step", "running", 0, 7)
    if not host_died:
        rig.deliver("RetryActivity", {"run": rig.plan().run, "message": "the step process was killed\nand more"})
    rig.finish()

    page = timeline.read(rig.run)
    assert story(page)[1:4] == [("step", "lost", 0, 7), ("retry", None, None, None), ("step", "finished", 4, 15)]
    cause = "The host delivered the step again." if host_died else "the step process was killed"
    assert page.events[2].message == cause
    assert (page.retries, page.repeated_batches, page.events[3].repeated_batches) == (1, 3, 3)


def test_a_pause_shows_its_breakpoint_and_the_resume_repeats_nothing(folder):
    rig = Rig(folder, recipe=troubled({7: lambda *_: rig.pause()}))
    rig.drive()
    rig.resume()
    rig.finish()
    page = timeline.read(rig.run)
    assert story(page)[1:5] == [
        ("step", "stopped", 0, 7),
        ("pause", None, None, None),
        ("resume", None, None, None),
        ("step", "finished", 7, 15),
    ]
    assert (page.events[1].breakpoint, page.events[4].breakpoint, page.repeated_batches) == ("pause", None, 0)


def test_each_resume_that_was_compared_says_so(folder):
    rig = Rig(folder, {"step": {"batches": 6}})
    rig.finish()
    steps = [event for event in timeline.read(rig.run).events if event.kind == "step"]
    assert [step.exactness for step in steps] == [None, "verified", "verified"]


def test_an_exception_shows_in_each_attempt_and_in_the_failure(folder):
    rig = Rig(folder, recipe=troubled(dict.fromkeys((3, 4), raising(ValueError("no such colour")))))
    rig.drive()
    page = timeline.read(rig.run)
    assert [event.kind for event in page.events] == ["start", "step", "retry", "step", "fail"]
    assert (page.events[1].outcome, page.events[1].breakpoint) == ("failed", "exception")
    assert all("no such colour" in event.message for event in page.events[1:])


def test_a_cursor_gives_only_what_is_new_and_earlier_pages_give_the_rest(folder, monkeypatch):
    monkeypatch.setattr(timeline, "EVENTS_PER_PAGE", 4)
    rig = Rig(folder, {"step": {"batches": 2}})
    first = timeline.read(rig.run)
    rig.finish()

    forward, cursor = [], first.cursor
    while (page := timeline.read(rig.run, cursor)).events:
        forward, cursor = forward + page.events, page.cursor
    page = timeline.read(rig.run)
    backward = page.events
    while page.earlier:
        page = timeline.read(rig.run, before=page.earlier)
        backward = backward + page.events

    assert len(forward) == 8 + 2
    assert sorted(event.id for event in first.events + forward) == sorted(event.id for event in backward)


def test_logs_can_be_read_from_the_end(folder, monkeypatch):
    monkeypatch.setattr(logs, "_CHUNKS_PER_PAGE", 2)
    run = Rig(folder).run
    for number in range(5):
        logs.write(run, [logs.line("info", str(number))])
    pages = [logs.read(run, before="end")]
    while pages[-1].earlier:
        pages.append(logs.read(run, before=pages[-1].earlier))
    assert [[line.message for line in page.logs] for page in pages] == [["3", "4"], ["1", "2"], ["0"]]
    logs.write(run, [logs.line("info", "new")])
    assert [line.message for line in logs.read(run, pages[0].cursor).logs] == ["new"]


@pytest.mark.parametrize("field", ["cursor", "before"])
def test_a_made_up_cursor_is_refused_by_name(folder, field):
    for read in (timeline.read, logs.read):
        with pytest.raises(InputError) as raised:
            read(Rig(folder).run, **{field: "../x"})
        assert raised.value.field == field
