"""Real runs on a host that delays, repeats and loses their activities. benchmarks/harsh.py is the large case."""

import pytest

from tests.support import chaos, harsh
from tests.support.server import Server

pytestmark = pytest.mark.slow

# It loses one step of the run that is left alone.
SEED = 170


def test_runs_and_a_search_end_with_their_undisturbed_weights(server, tmp_path):
    specs = {"alone": harsh.RUN, "controlled": harsh.RUN, "search": harsh.SEARCH}
    of_run, of_search = (chaos.undisturbed(server, spec) for spec in (harsh.RUN, harsh.SEARCH))
    expected = {"alone": of_run, "controlled": of_run, "search": of_search}
    with Server(tmp_path, harsh.settings(seed=SEED)) as host:
        report = harsh.wreak(host, SEED, specs, expected)
    assert report.wrong == []
    assert report.restarts
