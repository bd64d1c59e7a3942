import io

import pytest

from steptrain.client.display import ProgressLine, describe, trial_table
from tests.support.scripted_host import run_object

WORDS = "50%  step 1  epoch 3/5  loss 0.2500  1m 15s left"


class Terminal(io.StringIO):
    def isatty(self):
        return True


class NotebookOutput(io.StringIO):
    __module__ = "ipykernel.iostream"


def show(*runs):
    with ProgressLine() as line:
        for run in runs:
            line.show(run)


def test_a_pipe_gets_a_plain_line_now_and_then_and_each_warning_once(capsys):
    show(*[run_object(warnings=["\x1b[31m[bold]odd"])] * 3)
    assert capsys.readouterr() == ("", f"warning: \\x1b[31m[bold]odd\n{WORDS}\n")


@pytest.mark.parametrize(("stream", "kind"), [("sys.stderr", Terminal), ("sys.stdout", NotebookOutput)])
def test_a_terminal_or_notebook_gets_one_line_that_is_redrawn(monkeypatch, stream, kind):
    screen = kind()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(stream, screen)
    show(run_object(), run_object(status="paused"))
    _, first, second = screen.getvalue().split("\r")
    assert "━" in first and first.endswith(WORDS)
    assert "left" not in second and len(second) == len(first) + len("\n")


@pytest.mark.parametrize("done", [50, 100])
def test_a_run_that_waits_is_not_said_to_evaluate_or_to_be_nearly_done(done):
    run = run_object(waiting={"reason": "slot", "since": "2030-01-02T03:04:05Z", "message": "No slot."})
    run["progress"]["batches_done"] = done
    assert "loss 0.2500  No slot." in describe(run)


def test_stopped_trials_rank_below_those_that_went_on():
    ends = [("stopped", 0.1), ("completed", 0.3), ("failed", None), ("completed", 0.2), ("running", 0.15)]
    trials = [
        {"id": f"t{number}", "status": status, "metric": metric, "batches": 1, "hyperparameters": {}}
        for number, (status, metric) in enumerate(ends)
    ]
    search = run_object(spec={"search": {"metric": "loss", "mode": None}}, trials=trials)
    assert [line.plain.split()[0] for line in trial_table(search)[1:]] == ["t3", "t1", "t4", "t0", "t2"]
