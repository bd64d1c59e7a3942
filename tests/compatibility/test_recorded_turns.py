"""Orchestrations in flight must finish under every later release, so turns recorded on the real host are replayed.

Each line of a recording holds the request that the Durable extension (3.19.0) sent to an orchestrator, and what the
release answered or raised. Add recordings beside the old ones, and change none.
"""

import gzip
import json
from pathlib import Path

import azure.durable_functions as df
import azure.functions as func
import pytest

from orchestrators import estimate, search, training

ORCHESTRATORS = {training.NAME: training.train_run, search.NAME: search.search, estimate.NAME: estimate.estimate}
# The SDK appends a failed orchestrator's answer to the exception that it raises.
FAILURE_MARKER = "\n\n$OutOfProcData$:"

TURNS = [
    json.loads(line)
    for file in sorted((Path(__file__).parents[1] / "fixtures" / "durable").glob("*.jsonl.gz"))
    for line in gzip.decompress(file.read_bytes()).splitlines()
]


def replay(turn):
    handle = df.Orchestrator.create(ORCHESTRATORS[turn["orchestrator"]])
    try:
        return json.loads(handle(func.OrchestrationContext(json.dumps(turn["request"]))))
    except Exception as error:
        if FAILURE_MARKER not in str(error):
            raise
        return json.loads(str(error).partition(FAILURE_MARKER)[2])


def with_inputs_parsed(value):
    """A call's input is JSON inside JSON, where the order of keys means nothing."""
    if isinstance(value, list):
        return [with_inputs_parsed(item) for item in value]
    if isinstance(value, dict):
        return {
            key: json.loads(item) if key == "input" and isinstance(item, str) else with_inputs_parsed(item)
            for key, item in value.items()
        }
    return value


def test_every_orchestrator_has_recorded_turns():
    assert {turn["orchestrator"] for turn in TURNS} == ORCHESTRATORS.keys()


@pytest.mark.parametrize("turn", TURNS, ids=lambda turn: turn["request"]["instanceId"])
def test_a_recorded_turn_makes_the_same_calls_and_ends_the_same(turn):
    recorded = turn["answer"] if "answer" in turn else json.loads(turn["raised"].partition(FAILURE_MARKER)[2])
    assert with_inputs_parsed(replay(turn)) == with_inputs_parsed(recorded)
