"""Pages of a log: their size, their cost, and that they add up to the log. The timeline is kept the same way."""

import itertools
import json
import os
import time
from collections import Counter

import pytest

from steptrain.errors import UnavailableError
from steptrain.runs import logs
from steptrain.runs.records import RunFolder, in_parallel
from steptrain.views import timeline
from tests.support.rig import HookedStore, Rig

MIB = 2**20
_clock = itertools.count(1_700_000_000 * 10**9)


def write(run, *messages):
    logs.write(run, [logs.line("output", message) for message in messages])


def write_as_first_release(run, *messages):
    name = f"{next(_clock):020}-0abc"
    run.write(f"logs/{name}", logs.Chunk(lines=[logs.line("output", message) for message in messages]))
    return name


def write_event_as_first_release(run, event):
    name = f"{next(_clock):020}-{event.kind}"
    run.write(f"events/{name}", event)
    return name


either_writer = pytest.mark.parametrize("writer", [write, write_as_first_release])


def forwards(run, cursor=""):
    pages = [logs.read(run, cursor)]
    while pages[-1].more:
        pages.append(logs.read(run, pages[-1].cursor))
    return pages


def backwards(run):
    pages = [logs.read(run, before="end")]
    while pages[0].earlier:
        pages.insert(0, logs.read(run, before=pages[0].earlier))
    return pages


def messages(pages):
    return [line.message for page in pages for line in page.logs]


class MeteredStore(HookedStore):
    def __init__(self, inner):
        self.cost = Counter()
        super().__init__(inner, lambda verb, _key: self.cost.update([verb]))

    def read(self, key):
        data = super().read(key)
        self.cost.update(read=1, bytes=len(data or b""))
        return data

    def entries(self, prefix):
        entries = super().entries(prefix)
        self.cost.update(listing=1, keys=len(entries))
        return entries

    def _page(self, prefix, limit, position):
        keys, position = super()._page(prefix, limit, position)
        self.cost.update(listing=1, keys=len(keys))
        return keys, position


def cost_of(action, run, *arguments):
    store = MeteredStore(run.store)
    action(RunFolder(store, run.nonce), *arguments)
    return store.cost


@pytest.fixture
def run(folder):
    return RunFolder(folder, "n")


@either_writer
@pytest.mark.slow
def test_a_page_is_under_a_mebibyte_whatever_was_written(run, writer):
    chunks = [[f"{chunk} {number} " + "x" * 1000 for number in range(count)] for chunk, count in enumerate([600, 2500])]
    chunks += [["é\0😀" * 60_000], ["whole " * 100_000], ["."] * 20_000]
    for chunk in chunks:
        writer(run, *chunk)
    written = list(itertools.chain(*chunks))

    for pages in forwards(run), backwards(run):
        assert max(len(json.dumps(page.model_dump())) for page in pages) < MIB
        read = messages(pages)
        # The one line that fits no page comes as three.
        assert [*read[:3100], "".join(read[3100:3103]), *read[3103:]] == written


@either_writer
def test_a_page_reads_no_more_of_the_store_than_it_gives(run, writer):
    for _ in range(10):
        writer(run, "x" * 400_000)
    assert cost_of(logs.read, run)["bytes"] < MIB
    assert cost_of(logs.read, run, "", "end")["bytes"] < MIB


def test_a_huge_write_is_stored_in_chunks_of_a_page(run):
    write(run, "x" * 3 * MIB)
    assert max(entry.size for entry in run.store.entries(run.prefix)) < MIB


@pytest.mark.parametrize(("page_bytes", "chunks_per_page"), [(100, 200), (250, 1), (250, 200), (700, 2), (10**6, 3)])
def test_paging_either_way_and_from_any_cursor_loses_and_doubles_no_line(run, monkeypatch, page_bytes, chunks_per_page):
    numbers = map(str, itertools.count())
    for writer in write_as_first_release, write:
        for count in 1, 7, 0, 2, 1, 1, 5:
            writer(run, *itertools.islice(numbers, count))
    written = list(map(str, range(34)))
    monkeypatch.setattr(logs, "_PAGE_BYTES", page_bytes)
    monkeypatch.setattr(logs, "_CHUNKS_PER_PAGE", chunks_per_page)

    for pages in forwards(run), backwards(run):
        assert messages(pages) == written
        for done, page in enumerate(pages, 1):
            assert messages(pages[:done] + forwards(run, page.cursor)) == written
        assert [page.more for page in pages] == [True] * (len(pages) - 1) + [False]


def test_the_first_releases_cursors_still_lead_on_and_back(run):
    names = [write_as_first_release(run, message) for message in "abc"]
    write(run, "d")
    assert messages(forwards(run, names[0])) == ["b", "c", "d"]
    assert messages([logs.read(run, before=names[2])]) == ["a", "b"]
    assert messages([logs.read(run, names[0], "end")]) == ["b", "c", "d"]


@either_writer
def test_a_poll_with_nothing_new_costs_the_same_however_long_the_log_is(store, writer):
    run, costs = RunFolder(store, "n"), []
    for count in 2, 110:
        for _ in range(count):
            writer(run, "line")
        for cursor in forwards(run)[-1].cursor, logs.read(run, before="end").cursor:
            assert logs.read(run, cursor) == logs.LogPage(logs=[], cursor=cursor, more=False)
            costs.append(cost_of(logs.read, run, cursor))
    assert costs == [Counter(listing=1, keys=int(writer is write))] * 4
    assert cost_of(write, run, "new") == costs[0] + Counter(create=1)
    assert messages(forwards(run, cursor)) == ["new"]


def test_on_a_disk_a_poll_does_not_scan_the_whole_log(run, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _descriptor: None)
    for _ in range(450):
        write(run, "line")
    cursor, scan, scanned = logs.read(run, before="end").cursor, run.store._scan, []
    monkeypatch.setattr(run.store, "_scan", lambda path: scanned.extend(found := scan(path)) or found)
    logs.read(run, cursor)
    assert 0 < len(scanned) < 100


def test_a_line_from_a_process_whose_clock_is_behind_still_follows_the_cursor(run, monkeypatch):
    write(run, "first")
    cursor = logs.read(run).cursor
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    write(run, "second")
    assert messages(forwards(run, cursor)) == ["second"]


def test_a_follower_gets_each_line_of_racing_writers_once_and_in_their_order(store):
    run, seen, cursor = RunFolder(store, "n"), [], ""

    def work(who):
        nonlocal cursor
        for number in range(8):
            write(run, f"{who} {number}")
            if who == "a":
                page = logs.read(run, cursor)
                seen.append(page)
                cursor = page.cursor

    in_parallel(work, "abcd")
    read = messages(seen + forwards(run, cursor))
    assert sorted(read, key=lambda message: message[0]) == [f"{who} {number}" for who in "abcd" for number in range(8)]


each_damage = pytest.mark.parametrize(
    "spoil",
    [
        lambda store, key: store.delete(key),
        lambda store, key: store.write(key, b""),
        lambda store, key: store.write(key, store.read(key)[:-20]),
    ],
    ids=["missing", "empty", "cut short"],
)


@each_damage
def test_whichever_record_is_lost_the_other_lines_and_events_survive(folder, spoil):
    run, events = Rig(folder).run, [logs.new_event(kind) for kind in ("step", "retry", "step", "retry")]
    for message, event in zip("ab", events[:2], strict=True):
        write_as_first_release(run, message)
        write_event_as_first_release(run, event)
    for message, event in zip("cd", events[2:], strict=True):
        write(run, message)
        logs.write_event(run, event)
    cursors = logs.read(run).cursor, timeline.read(run).cursor
    keys = [
        each.key for name in ("logs", "log", "events", "timeline") for each in folder.entries(f"{run.prefix}{name}/")
    ]
    assert len(keys) == 8

    for key in keys:
        whole = folder.read(key)
        spoil(folder, key)
        shown = [event for event in timeline.read(run).events if event in events]
        for pages in forwards(run), backwards(run):
            assert len(shown) + len(set(messages(pages)) & set("abcd")) == 7
        assert logs.read(run, cursors[0]).logs == timeline.read(run, cursors[1]).events == []
        folder.write(key, whole)


@each_damage
def test_a_lost_chunk_is_reported_and_hides_nothing_else(run, spoil):
    for message in "abc":
        write(run, message)
    spoil(run.store, "runs/n/log/99/99/99/97.json")
    run.store.write("runs/n/log/00-stray.txt", b"")
    write(run, "d")
    for pages in forwards(run), backwards(run):
        first, lost, *rest = messages(pages)
        assert (first, rest) == ("a", ["c", "d"])
        assert lost.startswith("Some lines are lost here: runs/n/log/99/99/99/97.json is")


def test_each_batch_is_one_write_so_that_an_outage_doubles_no_line(run):
    def refuse(_verb, _key):
        if next(writes) == 1:
            raise UnavailableError("down")

    writes = itertools.count()
    flaky = RunFolder(HookedStore(run.store, refuse), run.nonce)
    lines = [logs.line("output", letter * 400_000) for letter in "abcde"]
    for batch in logs.batches(lines):
        try:
            logs.write(flaky, batch)
        except UnavailableError:
            logs.write(flaky, batch)
    assert [message[0] for message in messages(forwards(run))] == list("abcde")
    assert next(writes) == 4


@pytest.mark.parametrize("writer", [logs.write_event, write_event_as_first_release])
def test_a_poll_of_the_timeline_costs_the_same_however_many_events_there_are(store, writer):
    run, costs = Rig(store).run, []
    for count, retries in (2, 1), (30, 16):
        for number in range(count):
            writer(run, logs.new_event("retry" if number % 2 else "step"))
        cursor = timeline.read(run).cursor
        page = timeline.read(run, cursor)
        assert (page.events, page.cursor, page.retries) == ([], cursor, retries)
        costs.append(cost_of(timeline.read, run, cursor))
    assert costs[0] == costs[1]


def test_a_timeline_goes_on_from_the_first_releases_events_and_cursors(folder):
    run, events = Rig(folder).run, [logs.new_event(kind) for kind in ("step", "retry", "step", "retry")]
    names = [write_event_as_first_release(run, event) for event in events[:2]]
    assert [logs.retried_since(run, event) for event in events[::2]] == [True, False]
    for event in events[2:]:
        logs.write_event(run, event)
    assert logs.retried_since(run, events[2])
    page = timeline.read(run, f"{names[0]}.00000001")
    assert (page.events, page.retries) == (events[1:], 2)
    assert timeline.read(run, before=names[1]).events == events[:1]
