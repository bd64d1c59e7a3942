"""The dashboard in real Chromium, on a real embedded host. Any error in the console fails a test."""

import contextlib
import csv
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import steptrain
from steptrain.store import FolderStore
from tests.support import project_rig
from tests.support.browser import Tab, press, refusals, region
from tests.support.desk import until
from tests.support.server import SMALL, Server
from tests.views import logging_recipe

pytestmark = pytest.mark.slow

ENDLESS = SMALL | {"epochs": 100_000, "step": {"epochs": None}, "checkpoint": {"every_seconds": 3600}}
MARKUP = "<img src=x onerror=alert(1)><b class='injected'>&amp;\""
NOISY_MODEL = f"""
from torch import nn

def Net():
    print({MARKUP!r})
    return nn.Linear(2, 2)
"""
# It takes its address for a public one, so that no test opens a port to the network.
KEYED_HOST = """
from steptrain.host import lifecycle
from steptrain.cli import main
lifecycle.is_loopback = lambda listener: False
main()
"""


@pytest.fixture(scope="module")
def finished(server):
    spec = SMALL | {"name": "pair", "epochs": 2, "data": {"source": "mnist-sample", "validation": 0.1}}
    for run_id, lr in (("slow", 0.0001), ("fast", 0.01)):
        server.await_end(server.submit(spec | {"optimizer": {"lr": lr}, "tags": {"pace": run_id}}, run_id))


def last_batch_drawn(page):
    return int(
        re.search(r"training is \S+ at batch ([\d,]+)", loss_plot(page).get_attribute("aria-label"))[1].replace(",", "")
    )


def loss_plot(page):
    return region(page, "Loss").get_by_role("img", name="training is")


def downloaded(page, scope, button):
    with page.expect_download() as download:
        scope.get_by_role("button", name=button, exact=True).first.click()
    return download.value.path().read_bytes()


def test_a_run_is_started_from_the_form_watched_paused_resumed_and_downloaded(tab, server):
    page = tab.open()
    press(page, "New run")
    page.get_by_label("Id", exact=True).fill("by-form")
    page.get_by_label("Learning rate").fill("0.002")
    page.get_by_label("More spec keys").fill(json.dumps(ENDLESS))
    press(page, "Start")
    tab.drawn("#/runs/by-form")
    assert server.show("by-form")["spec"]["optimizer"]["lr"] == 0.002

    first = last_batch_drawn(page)
    page.get_by_role("button", name="Pause").focus()
    until(lambda: last_batch_drawn(page) > first)
    page.keyboard.press("Enter")  # the focus has outlived the polling
    expect(page.get_by_role("status")).to_have_text("Paused")
    expect(region(page, "Timeline")).to_contain_text("breakpoint: pause")
    paused_at = server.show("by-form")["progress"]["batches_done"]

    page.get_by_role("link", name="Checkpoints").click()
    data = downloaded(page, region(page, "Checkpoints"), "Download")
    latest = server.json("GET", "/api/runs/by-form/checkpoints/latest")
    assert hashlib.sha256(data).hexdigest() == latest["model"]["sha256"]

    page.get_by_role("link", name="Overview").click()
    press(page, "Resume")
    until(lambda: last_batch_drawn(page) > paused_at)
    expect(region(page, "Timeline")).to_contain_text("Resumed")
    cursors = [re.search(r"cursor=(\d+)", each.url)[1] for each in tab.requests if "/curves" in each.url]
    assert cursors[-1] != "0"

    press(page, "Cancel")
    page.keyboard.press("Enter")  # the safe choice has the focus
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert server.show("by-form")["status"] == "running"
    press(page, "Cancel")
    press(page, "Cancel the run")
    expect(page.get_by_role("status")).to_have_text("Cancelled")


def test_the_form_shows_errors_at_their_fields(tab):
    page = tab.open()
    press(page, "New run")
    epochs, more = page.get_by_label("Epochs"), page.get_by_label("More spec keys")
    more.fill("{seed")
    press(page, "Start")
    expect(more).to_have_accessible_description(re.compile("This is not JSON"))
    more.fill('{"sed": 1}')
    epochs.fill("many")
    press(page, "Start")
    expect(epochs).to_have_accessible_description(re.compile('^must be .*"many"'))
    expect(more).to_have_accessible_description(re.compile("Did you mean seed"))
    expect(epochs).to_be_focused()
    assert refusals(tab) == [400]


def test_polling_stops_in_a_hidden_tab_and_on_a_run_at_rest(tab, server):
    server.await_training(server.submit(ENDLESS, "watched"))
    tab.page.clock.install()
    page = tab.open("#/runs/watched?tab=spec")
    # A headless tab is never hidden, so this says it as the browser would.
    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""

    def calls_in_a_minute():
        before = tab.paths().count("/api/runs/watched")
        page.clock.run_for(60_000)
        page.evaluate("fetch('/api/dashboard').then(answer => answer.status)")  # earlier requests are reported by now
        return tab.paths().count("/api/runs/watched") - before

    def is_quiet():
        return not any(calls_in_a_minute() for _ in range(10))

    until(calls_in_a_minute)
    page.evaluate(set_hidden, True)
    until(is_quiet, 20)
    server.control("watched", "pause")
    page.evaluate(set_hidden, False)
    expect(page.get_by_role("status")).to_have_text("Paused")
    until(is_quiet, 20)


def test_a_host_that_is_away_is_named_and_the_page_recovers(tab, finished):
    page = tab.open("#/runs/fast")
    page.context.set_offline(True)
    page.get_by_role("link", name="Logs").click()
    expect(page.get_by_role("alert")).to_contain_text("The host does not answer")
    page.context.set_offline(False)
    expect(region(page, "Logs")).to_contain_text("Epoch 2 of 2")
    expect(page.locator("#trouble")).to_be_empty()
    assert all("ERR_INTERNET_DISCONNECTED" in line for line in tab.errors)
    tab.errors.clear()


def test_a_killed_step_shows_in_the_timeline_with_the_batches_repeated(tab, server):
    server.await_training(server.submit(ENDLESS, "killed"), beyond=100)
    page = tab.open("#/runs/killed")
    for step in server.step_processes():
        step.kill()
    timeline = region(page, "Timeline")
    expect(timeline).to_contain_text(re.compile(r"1 retry · [1-9][\d,]* batches repeated"))
    rows = [re.compile(r"Step 1.*(died|failed)"), "Retry", re.compile(r"Step 1.*repeated.*at work")]
    expect(timeline.get_by_role("listitem")).to_contain_text(rows)


def test_the_list_groups_filters_and_sorts_by_a_link_that_can_be_shared(tab, finished):
    page = tab.open()
    ids = page.locator("a.id")
    page.get_by_label("Filter runs").fill("PAIR")
    expect(ids).to_have_text(["fast", "slow"])
    expect(page.locator("tr.group")).to_have_text("pair2 runs")
    press(page, "Started")
    expect(ids).to_have_text(["slow", "fast"])
    page.get_by_label("Tag", exact=True).select_option("pace=slow")
    expect(ids).to_have_text(["slow"])
    page.reload()
    expect(ids).to_have_text(["slow"])
    expect(page.get_by_label("Filter runs")).to_have_value("PAIR")
    assert not any("charts" in path for path in tab.paths())
    expect(tab.open("#/?owner=nobody").get_by_role("heading", name="No run matches")).to_be_visible()


def test_runs_are_compared_by_curves_and_by_the_keys_that_differ(tab, finished):
    page = tab.open("#/?name=pair")
    page.get_by_label("Select slow").click()
    page.get_by_label("Select fast").click()
    expect(page.get_by_text("2 selected")).to_be_visible()
    page.get_by_role("link", name="Compare").click()
    tab.drawn("#/compare?runs=slow,fast")
    plot = region(page, "Validation accuracy").get_by_role("img")
    expect(plot).to_have_accessible_name(re.compile(r"slow is [\d.]+% .* fast is [\d.]+%"))
    cells = region(page, "Spec differences").locator("tbody :is(th, td)")
    expect(cells).to_have_text(["optimizer.lr", "0.0001", "0.01", "tags.pace", "slow", "fast"])


def test_results_show_the_matrix_and_the_mistakes_and_metrics_download(tab, server, finished):
    page = tab.open("#/runs/fast?tab=results")
    cells = region(page, "Confusion matrix").locator("tbody td").all_inner_texts()
    matrix = server.show("fast")["result"]["confusion_matrix"]
    assert [int(text.replace("·", "0")) for text in cells] == [samples for row in matrix for samples in row]
    assert region(page, "Worst mistakes").get_by_role("img").first.evaluate("image => image.naturalWidth") > 0
    page.get_by_role("link", name="Overview").click()
    assert downloaded(page, page, "Download CSV") == server.call("GET", "/api/runs/fast/metrics.csv").content


def test_a_run_is_forked_extended_and_deleted(tab, server, finished):
    page = tab.open("#/runs/fast?tab=spec")
    expect(region(page, "Environment")).to_contain_text("torch")
    press(page, "Fork")
    page.get_by_label("New id").fill("slow")
    page.keyboard.press("Enter")
    expect(page.get_by_label("New id")).to_have_accessible_description(re.compile("run slow exists"))
    assert refusals(tab) == [409]
    page.get_by_label("New id").fill("child")
    page.keyboard.press("Enter")
    tab.drawn("#/runs/child")
    press(page, "Extend")
    page.get_by_label("Epochs in all").fill("3")
    page.keyboard.press("Enter")
    expect(page.locator(".figures")).to_contain_text("Epochs3of 3")
    press(page, "Delete")
    assert server.show("child")["parent"]["id"] == "fast"
    press(page, "Delete the run")
    tab.drawn("#/")
    assert server.call("GET", "/api/runs/child").status_code == 404
    assert set(refusals(tab)) <= {404}  # a poll may cross the deletion


def test_a_run_that_is_deleted_while_it_is_open_is_said_to_be_gone(tab, server):
    server.control(server.submit(SMALL, "gone"), "cancel")
    page = tab.open("#/runs/gone?tab=spec")
    server.json("DELETE", "/api/runs/gone")
    page.get_by_role("link", name="Logs").click()
    expect(page.get_by_role("heading", name="There is no run gone")).to_be_visible()
    assert set(refusals(tab)) == {404}


def test_a_search_shows_its_leaderboard_curves_and_coordinates(tab, server):
    space = {"optimizer.lr": {"type": "log", "minval": -4, "maxval": -1}}
    search = {"searcher": "adaptive_asha", "metric": "accuracy", "max_trials": 4, "bracket_rungs": [2], "space": space}
    server.submit(SMALL | {"batches": 40, "search": search}, "sweep")
    page = tab.open()
    page.get_by_role("link", name="sweep", exact=True).click()
    expect(page.get_by_role("status")).to_have_text("Completed")
    winner = server.show("sweep")["result"]["best_trial"]
    rows = region(page, "Leaderboard").locator("tbody tr")
    expect(rows).to_contain_text(["winner", "Stopped", "Stopped", "Stopped"])
    expect(region(page, "Hyperparameters").locator("path")).to_have_count(4)
    plot = region(page, "Validation accuracy").get_by_role("img")
    expect(plot).to_have_accessible_name(re.compile(r"(Trial \d is [\d.]+% at batch 10; ){3}Trial \d is .* batch 40"))
    rows.first.get_by_role("link").click()
    tab.drawn(f"#/runs/{winner}")
    expect(page.get_by_role("button", name="Delete")).to_have_count(0)


def test_a_failed_run_leads_with_its_cause(tab, server):
    run = server.await_end(server.submit(SMALL | {"optimizer": {"name": "sgd", "lr": 1e12}}, "diverged"), "failed")
    page = tab.open("#/runs/diverged")
    expect(page.get_by_role("region").first).to_contain_text(run["error"]["message"])
    tab.open("#/runs/diverged?tab=results")
    assert server.json("GET", "/api/runs/diverged/samples") == {"split": None, "samples": [], "mistakes": []}
    expect(tab.open("#/?status=failed").locator(".cause")).to_contain_text(run["error"]["message"][:40])


def test_names_labels_and_logs_full_of_html_stay_text_and_fit_a_phone(tab, server, tmp_path):
    labels = [MARKUP, "</td><script>alert(2)</script>"]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["a", "b", "label"], *([n % 7, n, labels[n % 2]] for n in range(60))])
    (tmp_path / "net.py").write_text(NOISY_MODEL)
    spec = {"name": MARKUP, "tags": {"note": MARKUP}, "model": "net.py:Net", "epochs": 1}
    spec["data"] = {"source": "rows.csv", "label_column": "label", "test": 0.3}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    steptrain.Client(server.url, server.home.key()).start(tmp_path / "spec.json", id="markup").wait()

    tab.page.set_viewport_size({"width": 375, "height": 700})
    for fragment, place in [
        ("#/?q=markup", "tr.group"),
        ("#/runs/markup", "h1"),
        ("#/runs/markup?tab=results", "table.matrix"),
        ("#/runs/markup?tab=checkpoints", ".tag"),
        ("#/runs/markup?tab=logs", ".log"),
        ("#/runs/markup?tab=spec", ".facts"),
        ("#/compare?runs=markup", "tbody"),
    ]:
        page = tab.open(fragment)
        assert MARKUP in page.locator(place).first.text_content(), fragment
        assert page.locator(".injected, img[src=x], main script").count() == 0, fragment
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, fragment


def test_a_recipes_run_shows_what_it_logged_and_claims_no_model(tab, server):
    rig = project_rig.finished(FolderStore(server.home.store), logging_recipe.LOGGING, logging_recipe.LENGTH)
    name, page = logging_recipe.MARKUP, tab.open(f"#/runs/{rig.record.id}")
    for title, end in {
        "Logged loss": "training is 24.5 at batch 50; epoch mean is 50.5 at batch 52",
        f"Logged {name}": "epoch mean is 7 at batch 50",
    }.items():
        expect(region(page, title).get_by_role("img")).to_have_accessible_name(f"{title}: {end}")
    expect(region(page, "Validation hard/loss")).to_be_visible()
    expect(page.locator(".figures")).to_contain_text("Test loss")

    page.get_by_role("link", name="Files").click()
    expect(page.get_by_alt_text(f"{name} at batch 50")).to_have_js_property("naturalWidth", 14)
    page.get_by_label(f"Batch of {name}").press("ArrowLeft")
    expect(page.get_by_alt_text(f"{name} at batch 45")).to_have_js_property("naturalWidth", 13)
    assert sum("/files/" in path for path in tab.paths()) == 2
    assert downloaded(page, region(page, "Files"), "Download") == logging_recipe.PAGE
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.locator("img[src=x]").count() == 0 and page.evaluate("document.documentElement.scrollWidth") <= 375

    page.get_by_role("link", name="Spec").click()
    expect(region(page, "Spec")).to_contain_text("train.py:Mine")
    expect(region(page, "Spec")).not_to_contain_text("cnn")
    tab.open(f"#/compare?runs={rig.record.id}")
    expect(page.get_by_role("heading", name="Logged")).to_have_text(
        ["Logged loss", f"Logged {name} by epoch", "Logged lr by epoch"]
    )


def test_the_key_is_asked_for_once_and_sent_only_as_a_header(browser, server, finished, tmp_path):
    key = "open-sesame"
    command = ("-c", KEYED_HOST, "serve", "--port", "0", "--key", key)
    with Server(tmp_path, command=command) as keyed, contextlib.closing(Tab(browser, keyed.url)) as tab:
        page = tab.page
        page.goto(tab.url)
        field = page.get_by_label("Key", exact=True)
        field.fill("wrong")
        press(page, "Continue")
        expect(field).to_have_accessible_description("The host refused this key.")
        field.fill(key)
        press(page, "Continue")
        expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
        assert refusals(tab) == [401, 401]

        shutil.copytree(server.home.store, keyed.home.store, dirs_exist_ok=True)
        page.reload()
        tab.open("#/runs/fast?tab=checkpoints")
        assert downloaded(page, region(page, "Checkpoints"), "Download")
        assert tab.errors == []
        assert not any(key in url for url in [page.url, *(request.url for request in tab.requests)])

        with page.expect_popup() as popup:  # it gets a copy of the session's storage
            page.evaluate("void open(location.href)")
        expect(region(popup.value, "Checkpoints")).to_be_visible()
        press(page, "Forget key")
        expect(field).to_be_visible()
        expect(popup.value.get_by_label("Key", exact=True)).to_be_visible()


def test_the_command_line_links_to_a_run_on_a_host_that_stays(tab, server):
    command = [sys.executable, "-m", "steptrain", "run", "--set", "data=mnist-sample", "--id", "linked", "--detach"]
    printed = subprocess.run(
        command, cwd=server.home.path.parent, env=os.environ | server.environ, capture_output=True, text=True
    )
    tab.page.goto(re.search(r"Dashboard: (\S+)", printed.stderr)[1])
    expect(tab.drawn("#/runs/linked").get_by_role("heading", level=1)).to_have_text("cnn-mnist-sample")
