import io

import pytest

from steptrain.client.display import ProgressLine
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
