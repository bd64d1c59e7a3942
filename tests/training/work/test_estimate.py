"""A dry run's arithmetic, with a clock that only the recipe moves."""

import pytest

from steptrain.settings import Settings
from steptrain.spec import merge, parse_spec
from steptrain.steps.attempt import StepContext
from steptrain.steps.payloads import EstimateRequest
from tests.support.rig import TINY, Tiny, execute_cold
from tests.support.shelf import Shelf


@pytest.mark.parametrize(("executor", "builds"), [("process", 1), ("ray", 3)])
def test_only_remote_steps_are_charged_for_building_the_model_again(folder, executor, builds):
    built = []

    class SlowToBuild(Tiny):
        def build_model(self):
            built.append(self)
            return super().build_model()

    spec = parse_spec(merge(TINY, {"step": {"epochs": 1}, "resources": {"executor": executor}}))
    request = EstimateRequest(spec=Shelf(folder).put(spec.model_dump_json().encode()))
    context = StepContext(Settings(folder, None), clock=lambda: 10.0 * len(built))
    estimate = execute_cold(context, request, SlowToBuild).estimate
    assert (estimate.steps, estimate.total_seconds) == (3, 10 * builds)
