"""Runs whose activities pass through the real dispatch, which is what reports them, and the curves to expect."""

from types import SimpleNamespace
from unittest import mock

from steptrain.executors import dispatch
from steptrain.spec.validation import parse
from steptrain.steps.payloads import EvaluateRequest, TrainRequest
from tests.support.rig import Rig
from tests.support.search_rig import SearchRig

_REQUESTS = {"TrainActivity": TrainRequest, "EvaluateActivity": EvaluateRequest}


class TrackedRig(Rig):
    def deliver(self, name, payload, store=None):
        if name not in _REQUESTS:
            return super().deliver(name, payload, store)
        in_process = super().deliver
        executor = SimpleNamespace(
            run=lambda *_, **__: _REQUESTS[name].result_type.model_validate(in_process(name, payload, store))
        )
        with mock.patch.multiple(dispatch, current_settings=lambda: self.settings, _executor=executor):
            return dispatch.dispatch(parse(_REQUESTS[name], payload, "payload"))


class TrackedSearchRig(TrackedRig, SearchRig):
    pass


def expected_curves(rows, *tests):
    """By name, (batch, value) in order. Each of `tests` is a batch, and the test metrics there."""
    epochs = [row for row in rows if row["kind"] == "epoch"]
    curves = {
        "train/loss": [(row["batch"], row["loss"]) for row in rows if row["kind"] == "batch"],
        "train/epoch_loss": [(row["batch"], row["loss"]) for row in epochs],
        "train/lr": sorted({(row["batch"], row["lr"]) for row in rows}),
        "epoch": [(row["batch"], row["epoch"]) for row in epochs],
    }
    scored = [("validation", row["batch"], row["validation"] or {}) for row in rows] + [("test", *t) for t in tests]
    for split, batch, metrics in scored:
        for name, value in metrics.items():
            curves.setdefault(f"{split}/{name}", []).append((batch, value))
    return {name: curve for name, curve in curves.items() if curve}
