"""The pages say what is true, also when a run is changed or the host is in trouble.

Runs that only need to exist are trained in this process, into the host's store.
"""

import re
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from steptrain.client import display
from steptrain.control import verbs
from steptrain.dashboard import assets
from steptrain.runs import logs
from steptrain.store import FolderStore
from tests.support.browser import press, refusals, region
from tests.support.project_rig import ProjectRig
from tests.support.rig import Rig, troubled
from tests.support.search_rig import SearchRig
from tests.support.server import SMALL
from tests.views.test_curves import Validated

pytestmark = pytest.mark.slow

FAILING = """
class Mine(Base):
    def shift(self, model):
        raise ValueError("\\x1b[31mno such colour\\x1b[0m")
"""


@pytest.fixture(scope="module")
def store(server):
    return FolderStore(server.home.store)


@pytest.fixture(scope="module")
def parent(server):
    return server.await_end(server.submit(SMALL | {"epochs": 1}, "parent"))


def trained(store, run_id, changes=None):
    rig = Rig(store, changes, Validated, run_id=run_id)
    rig.finish()
    return rig


def paused(store, run_id, changes=None, batch=7):
    rig = Rig(store, changes, troubled({batch: lambda *_: rig.pause()}, Validated), run_id=run_id)
    rig.drive()
    return rig


def come_back(page):
    page.evaluate("dispatchEvent(new Event('focus'))")


def fits(page):
    """Neither the page nor a table in it is wider than the window."""
    boxes = "[document.documentElement, ...document.querySelectorAll('.scroll:has(table), .flush')]"
    return page.evaluate(f"{boxes}.every((box) => box.scrollWidth <= box.clientWidth)")


def test_numbers_and_durations_read_as_the_command_line_prints_them(tab):
    source = (Path(assets.__file__).parent / "static/js/format.js").read_text(encoding="utf-8")
    module = f"data:text/javascript,{quote(source)}"
    values = [0, 1.234e-5, 0.000123456, 0.00099996, 0.03125, 0.09375, 0.25, 29 / 32, -1.5, 2.5, 59.6, 69, 3725, 1e100]
    show = "(value) => [f.metricValue('loss', value), f.metricValue('accuracy', value), f.duration(value % 1e6)]"
    shown = tab.page.evaluate(f"([url, values]) => import(url).then((f) => values.map({show}))", [module, values])
    for value, (loss, accuracy, duration) in zip(values, shown, strict=True):
        assert (loss, accuracy) == (display.number(value), display.metric_value("accuracy", value))
        assert value < 0 or duration == display.duration(value % 1e6)


def test_sorting_by_best_ranks_all_accuracies_together(tab, store):
    for run_id, name, lr in (("rank-a", "x", 0.05), ("rank-b", "y", 0.01), ("rank-c", "x", 0.0001)):
        trained(store, run_id, {"name": name, "optimizer": {"lr": lr}})
    rig = paused(store, "rank-d", {"name": "x", "monitor": "accuracy", "optimizer": {"lr": 0.0001}})
    verbs.cancel(rig.settings, rig.record)
    page = tab.open("#/?q=rank-")
    press(page, "Best")
    cells = tab.drawn("#/?q=rank-&sort=best").locator("td.best").all_inner_texts()
    values = [float(cell.partition("%")[0]) for cell in cells]
    assert len(values) == 4 and values == sorted(values, reverse=True)
    assert "validation" not in cells[0] and "validation accuracy" in "".join(cells)
    for width in (1150, 1000, 375):
        page.set_viewport_size({"width": width, "height": 700})
        assert fits(page), width


def test_a_fork_from_the_end_trains_more_or_says_that_nothing_is_left(tab, server, parent):
    for run_id, epochs in (("idle", ""), ("further", "2")):
        page = tab.open("#/runs/parent")
        press(page, "Fork")
        expect(page.get_by_label("Epochs in all")).to_have_accessible_description(re.compile("only if you give more"))
        page.get_by_label("Epochs in all").fill(epochs)
        page.get_by_label("Changes to the spec").fill('{"optimizer.lr": 0.0001}')
        page.get_by_label("New id").fill(run_id)
        page.keyboard.press("Enter")
        expect(tab.drawn(f"#/runs/{run_id}").get_by_text("Nothing is left to train")).to_have_count(0 if epochs else 1)
        run = server.await_end(run_id)
        assert run["spec"]["optimizer"]["lr"] == 0.0001
        assert (run["result"]["weights_sha256"] == parent["result"]["weights_sha256"]) == (not epochs)


def test_resuming_own_code_says_that_it_is_a_snapshot(tab, store):
    rig = ProjectRig(store, FAILING)
    rig.drive()
    page, command = tab.open(f"#/runs/{rig.record.id}"), f"steptrain resume {rig.record.id} --code ."
    expect(region(page, "Cause")).to_contain_text(command)
    expect(region(page, "Cause")).to_contain_text(": no such colour")
    expect(page.get_by_role("button", name="Fork")).to_have_count(0)
    assert "\x1b" not in page.locator("main").text_content()
    press(page, "Resume")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(f"keeps a snapshot.*{command}"))


def test_an_id_that_exists_is_not_opened_as_if_it_were_new(tab, server, store, parent):
    page = tab.open()
    press(page, "New run")
    page.get_by_label("Id", exact=True).fill("parent")
    page.get_by_label("More spec keys").fill(
        "model=mlp\nmodel.args.hidden=16\nmodel.args.dropout=.2\nepochs=1\nresources.threads=1\nresources.device=cpu"
    )
    page.get_by_label("Data", exact=True).fill("")  # which must not mean all of MNIST
    press(page, "Start")
    expect(page.get_by_label("Id", exact=True)).to_have_accessible_description(re.compile("exists already"))

    rig = trained(store, "forked", {"monitor": "loss"})
    fork = rig.fork()
    verbs.cancel(fork.settings, fork.record)
    press(tab.open("#/runs/forked"), "Fork")
    page.get_by_label("New id").fill(fork.record.id)
    for index, answer in ((0, "exists already"), (2, "forked from another checkpoint")):
        page.get_by_label("Checkpoint", exact=True).select_option(index=index)
        press(page.get_by_role("dialog"), "Fork")
        expect(page.get_by_label("New id")).to_have_accessible_description(re.compile(answer))
    assert refusals(tab) == [409]


def test_compare_follows_runs_that_are_extended_or_replaced_elsewhere(tab, store):
    longer, replaced = trained(store, "longer"), trained(store, "replaced")
    plot = region(tab.open("#/compare?runs=longer,replaced"), "Training loss").get_by_role("img")
    longer.resume(epochs=4)
    longer.finish()
    replaced.delete()
    loss = trained(store, "replaced", {"optimizer": {"lr": 0.05}}).now.result.final_loss
    come_back(tab.page)
    expect(plot).to_have_accessible_name(re.compile(rf"longer is \S+ at batch 20; replaced is {loss:.4f} at batch 15"))


def test_a_changed_setting_is_named_with_both_its_values(tab, store):
    rig = paused(store, "changed")
    early = rig.checkpoints()[0].id
    rig.resume({"optimizer": {"lr": 0.01}})
    rig.finish()
    fork = rig.fork(early)
    fork.finish()
    sentence = "Changed after batch 7: optimizer.lr from 0.001 to 0.01."
    for run_id in ("changed", fork.record.id):
        expect(region(tab.open(f"#/runs/{run_id}"), "Timeline")).to_contain_text(sentence)
        expect(region(tab.open(f"#/runs/{run_id}?tab=logs"), "Logs")).to_contain_text(sentence)
        expect(region(tab.open(f"#/runs/{run_id}?tab=spec"), "Spec")).to_contain_text("0.01was 0.001 up to batch 7")

    rig.delete()
    page = tab.open(f"#/runs/{fork.record.id}")
    come_back(page)
    expect(page.get_by_text("Forked from changed, which is deleted")).to_be_visible()
    expect(page.get_by_role("link", name="Compare with parent")).to_have_count(0)
    assert set(refusals(tab)) == {404}


def test_a_run_that_is_extended_and_paused_at_once_shows_its_new_length(tab, store):
    rig = trained(store, "extended", {"epochs": 2, "step": {"epochs": 1}})
    rig.resume(epochs=200)
    verbs.pause(rig.settings, rig.record, "pause")
    page = tab.open("#/runs/extended")
    expect(page.locator(".figures")).to_contain_text("Progress1%10 of 1,000 batches")
    expect(page.locator(".figures")).to_contain_text("ExactnessVerifiedat 1 resume")
    expect(region(page, "Timeline").get_by_text("resume verified")).to_have_count(1)
    expect(tab.open("#/?q=extended").locator("td.amount")).to_have_text("1%")


def test_a_trial_says_how_it_ended_and_what_it_tried(tab, store):
    space = {"optimizer.lr": {"type": "log", "minval": -4, "maxval": -1}}
    search = {"searcher": "adaptive_asha", "max_trials": 4, "bracket_rungs": [2], "space": space}
    rig = SearchRig(store, {"batches": 12, "search": search}, Validated, run_id="asha")
    rig.drive()
    stopped = next(trial for trial in rig.view().trials if trial.status == "stopped")
    page = tab.open(f"#/runs/{stopped.id}")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    line = page.locator(".trial")
    expect(line).to_contain_text(f"did not win.optimizer.lr={stopped.hyperparameters['optimizer.lr']:.4g}")
    expect(page.locator(".figures")).to_contain_text(re.compile("Epochs1in part, stopped early.*in epoch 1"))
    expect(region(page, "Timeline").locator("li b").last).to_have_text("Stopped")
    tab.open(f"#/runs/{rig.now.result.best_trial}")
    expect(page.get_by_role("status")).to_have_text("Completed")
    expect(line).to_contain_text("won its search")


def test_a_search_over_seeds_leads_with_the_mean(tab, store):
    search = {"searcher": "grid", "space": {"seed": {"type": "categorical", "vals": [1, 2, 3]}}}
    rig = SearchRig(store, {"batches": 3, "search": search}, Validated, run_id="seeds")
    rig.drive()
    tab.page.set_viewport_size({"width": 375, "height": 700})
    page, mean = tab.open("#/runs/seeds"), sum(trial.metric for trial in rig.view().trials) / 3
    expect(region(page, "Settings, over seed").locator('[data-label="Mean loss"]')).to_have_text(f"{mean:.4f}")
    expect(page.get_by_label("Warnings")).to_contain_text("luckiest")
    assert fits(page)

    plot = region(tab.open("#/compare?runs=seeds"), "Training loss").get_by_role("img")
    expect(plot).to_have_accessible_name(re.compile(r"seeds is \S+ at batch 3$"))
    best = tab.open("#/compare?runs=seeds-t1,seeds-t2,seeds-t3").locator("td.lead:has(.tag) a")
    expect(best).to_have_text(rig.now.result.best_trial)
    seeds = region(tab.open("#/compare?runs=seeds&keys=all"), "Spec differences").locator(
        'tr:has(code:text-is("seed")) td'
    )
    expect(seeds).to_have_text(str(rig.view().trials[0].hyperparameters["seed"]))


def test_one_checkpoint_is_the_best_and_logs_have_no_colour_codes(tab, store):
    rig = trained(store, "improving", {"monitor": "loss"})
    logs.write(rig.run, [logs.line("output", "a \x1b[1;31mred\x1b[0m word")])
    assert region(tab.open("#/runs/improving?tab=checkpoints"), "Checkpoints").inner_text().count("best") == 1
    assert "a red word" in region(tab.open("#/runs/improving?tab=logs"), "Logs").inner_text()


def test_compare_marks_the_best_sorts_and_outlasts_a_run_that_cannot_be_read(tab, store):
    rigs = [trained(store, f"cmp-{n}", {"optimizer": {"lr": lr}}) for n, lr in enumerate((0.0001, 0.05))]
    assert rigs[0].now.result.accuracy < rigs[1].now.result.accuracy
    paused(store, "cmp-short", batch=3)
    tab.page.route("**/api/runs/cmp-lost", lambda route: route.fulfill(status=500))
    page = tab.open("#/compare?runs=cmp-lost,cmp-0,cmp-1")
    page.get_by_label("Id of a run to add").fill(" cmp-short ")
    press(page, "Add")
    expect(region(page, "Training loss").get_by_role("img")).to_have_accessible_name(re.compile("short is .* batch 3"))
    press(page, "Result")
    rows = [re.compile("cmp-1best test accuracy"), re.compile("cmp-0(?!best)"), "cannot be read", "cmp-short"]
    expect(page.locator(".flush tbody tr")).to_contain_text(rows)
    page.set_viewport_size({"width": 375, "height": 700})
    assert fits(page)
    assert set(refusals(tab)) == {500}


def test_the_list_is_found_again_as_it_was_left(tab, store):
    trained(store, "tagged", {"tags": {"team": "a"}})
    page = tab.open("#/?sort=name&pick=tagged")
    page.get_by_label("Filter runs").fill(" tagged ")
    tab.drawn("#/?sort=name&pick=tagged&q=tagged").get_by_role("link", name="team=a").click()
    left = "#/?sort=name&pick=tagged&q=tagged&tag=team%3Da"
    tab.drawn(left).get_by_role("link", name="tagged").click()
    tab.drawn("#/runs/tagged").get_by_role("link", name="Runs").click()
    expect(tab.drawn(left).get_by_label("Select tagged")).to_be_checked()


def test_the_form_marks_every_wrong_field_at_once(tab):
    page = tab.open()
    press(page, "New run")
    wrong = {
        "Model": ("mpl", "Did you mean mlp"),
        "Data": ("mnsit", "Did you mean mnist"),
        "Epochs": ("0", "must be"),
        "Batch size": ("x", "must be"),
        "Learning rate": ("-1", "must be"),
        "Validation share": ("10%", "no percent sign"),
        "Id": ("a b", "letters, digits"),
    }
    for label, (text, _) in wrong.items():
        page.get_by_label(label, exact=True).fill(text)
    press(page, "Start")
    for label, (_, words) in wrong.items():
        expect(page.get_by_label(label, exact=True)).to_have_accessible_description(re.compile(words))
    assert refusals(tab) == [400]
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_a_value_that_set_reads_as_yaml_is_not_sent_as_text(tab):
    page = tab.open()
    page.route("**/api/runs?*", lambda route: None)
    press(page, "New run")
    keys = page.get_by_label("More spec keys")
    keys.fill("recipe.args.sizes={a: 1}")
    press(page, "Start")
    expect(keys).to_have_accessible_description(re.compile("recipe.args.sizes as JSON"))
    keys.fill("recipe.args.augment=False")
    with page.expect_request("**/api/runs?*") as sent:
        press(page, "Start")
    assert sent.value.post_data_json["recipe"] == {"args": {"augment": False}}


def test_a_run_whose_step_may_be_lost_can_be_resumed_and_has_no_time_left(tab, store):
    run = paused(store, "lost").view().model_dump(mode="json")
    waiting = {"reason": "unknown", "since": "2020-01-02T03:04:05Z", "message": "Nothing holds it up."}
    tab.page.route(
        "**/api/runs/lost", lambda route: route.fulfill(json=run | {"status": "running", "waiting": waiting})
    )
    tab.page.route("**/api/runs/lost/resume", lambda route: route.fulfill(json={}))
    page = tab.open("#/runs/lost")
    expect(page.locator(".figures")).to_contain_text("Time left\N{EN DASH}")
    with page.expect_request("**/api/runs/lost/resume"):
        press(page, "Resume")


def test_a_request_that_hangs_is_shown_and_a_sent_form_cannot_be_cancelled(tab, parent):
    held = []
    tab.page.clock.install()
    page = tab.open("#/?q=parent")
    page.route("**/api/summaries*", lambda route: held.append(route), times=1)
    with page.expect_request("**/api/summaries*"):
        come_back(page)
    page.clock.run_for(5000)
    expect(page.locator("#trouble")).to_contain_text("slow to answer")
    press(page, "Try again")
    expect(page.locator("#trouble")).to_be_empty()

    page.route("**/api/runs?*", lambda route: held.append(route))
    press(page, "New run")
    press(page, "Start")
    expect(page.get_by_role("button", name="Cancel")).to_be_disabled()
    page.keyboard.press("Escape")
    expect(page.get_by_text("can no longer be cancelled")).to_be_visible()


def test_the_word_of_an_outage_ends_with_it(tab, parent):
    page = tab.open("#/runs/parent")
    page.context.set_offline(True)
    press(page, "Download CSV")
    expect(page.locator(".toast")).to_contain_text("The host does not answer")
    page.context.set_offline(False)
    expect(page.locator(".toast")).to_have_count(0)
    assert all("ERR_INTERNET_DISCONNECTED" in line for line in tab.errors)
    tab.errors.clear()
