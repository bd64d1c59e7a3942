"""Determined's configs, read as specs."""

import json

import pytest

from steptrain.client.source import SpecSource
from steptrain.errors import InputError
from steptrain.spec import parse_spec

TIDY = {
    "entrypoint": "model_def:Trial",
    "hyperparameters": {"global_batch_size": 32, "lr": {"type": "log", "base": 10, "minval": -4, "maxval": -1}},
    "searcher": {"name": "random", "metric": "validation_loss", "max_trials": 4, "max_length": {"epochs": 2}},
}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "model_def.py").write_text("from determined import pytorch\nclass Trial(pytorch.PyTorchTrial): ...")

    def read(*assignments, **changes):
        (tmp_path / "experiment.yaml").write_text(json.dumps(TIDY | changes))
        return parse_spec(SpecSource.of(tmp_path / "experiment.yaml", assignments).given)

    return read


def test_a_complete_config_needs_no_guess(read):
    spec = read(
        name="mine",
        labels=["a"],
        searcher={
            "name": "adaptive_asha",
            "metric": "val_acc",
            "smaller_is_better": False,
            "max_trials": 20,
            "time_metric": "batches",
            "max_time": 900,
            "mode": "aggressive",
            "divisor": 3,
        },
        resources={"slots_per_trial": 1, "max_slots": 4},
        min_validation_period={"batches": 100},
        min_checkpoint_period={"batches": 200},
        checkpoint_storage={"save_experiment_best": 3, "save_trial_best": 0, "save_trial_latest": 0},
        max_restarts=2,
        reproducibility={"experiment_seed": 7},
    )
    assert spec.determined.notes == []
    assert (spec.name, spec.tags, spec.recipe.name, spec.batches, spec.seed) == (
        "mine",
        {"a": ""},
        "model_def.py:Trial",
        900,
        7,
    )
    assert (spec.monitor.every_batches, spec.checkpoint.every_batches, spec.limits.failures) == (100, 200, 3)
    search = spec.search
    assert (search.sign, search.brackets, search.divisor, search.wave_size, search.keep_best) == (
        -1,
        "aggressive",
        3,
        4,
        3,
    )


def test_a_single_trial_is_an_ordinary_run(read):
    spec = read("searcher.name=single", "hyperparameters.lr=0.5", "resources.threads=1", "step.batches=9")
    assert (spec.search, spec.recipe.args) == (None, {"global_batch_size": 32, "lr": 0.5})
    assert (spec.resources.threads, spec.step.batches) == (1, 9)


@pytest.mark.parametrize(
    ("assignments", "words", "length"),
    [
        (["searcher.max_length=null"], "no training length, so it is 5 epochs", (5, "epochs")),
        (["searcher.max_length=null", "hyperparameters.num_epochs=3"], "the hyperparameter num_epochs", (3, "epochs")),
        (["searcher.max_length=null", "entrypoint=python3 model_def.py --batches 9"], "is not run", (9, "batches")),
        (["searcher.max_length=100"], "is taken as 100 batches", (100, "batches")),
        (["searcher.max_length=null", "searcher.max_length.records=100"], "4 batches of 32", (4, "batches")),
        (["searcher.max_length=null", "searcher.max_time=7"], "max_time is taken as 7 batches", (7, "batches")),
        (["entrypoint=null"], "The trial model_def.py:Trial is trained", (2, "epochs")),
        (["resources.slots_per_trial=2"], "slots_per_trial is 2", (2, "epochs")),
        (["searcher.metric=validation_accuracy"], "a larger validation_accuracy is taken as better", (2, "epochs")),
        (["searcher.mode=max"], "is taken as smaller_is_better: false", (2, "epochs")),
        (["searcher.name=async_halving"], "adaptive_asha is taken", (2, "epochs")),
        (["hyperparameters.d={type: float, min: 0, max: 1}"], "is read with type: double, minval: 0", (2, "epochs")),
    ],
)
def test_each_guess_is_stated(read, assignments, words, length):
    spec = read(*assignments)
    assert words in " ".join(spec.determined.notes)
    assert (spec.length, spec.length_unit) == length


def test_keys_that_mean_nothing_are_listed_once_and_their_values_stay_here(read):
    spec = read(
        hyperparameters={},
        environment={"environment_variables": ["TOKEN=hush"]},
        checkpoint_storage={"type": "s3", "secret_key": "hush"},
        resources={"shm_size": 9},
    )
    assert spec.determined.notes == [
        "There is no hyperparameter global_batch_size. A trial that asks for it gets 64.",
        "These keys mean nothing here, and are ignored: environment, checkpoint_storage.type, "
        "checkpoint_storage.secret_key, resources.shm_size.",
    ]
    assert "hush" not in spec.model_dump_json()


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("hyperparameters.lr.minval=0", "hyperparameters.lr.minval: the range is reversed"),
        ("searcher.max_trials=10001", "searcher.max_trials: a search may have at most 10,000"),
        ("searcher.name=grid", "hyperparameters.lr.count: is required"),
        ("searcher.name=pbt", "searcher.name: pbt is not supported"),
        ("searcher.source_trial_id=3", "a warm start is not supported"),
        ("searcher.max_length.batches=3", "give one of batches, records and epochs"),
        ("searcher=random", "searcher: must be a mapping"),
        ("max_restarts=often", "max_restarts: must be a whole number"),
        ("entrypoint=python3 train.py", "there is no train.py beside the config"),
    ],
)
def test_a_fault_is_named_by_determineds_key(read, assignment, words):
    with pytest.raises(InputError) as refusal:
        read(assignment)
    assert words in refusal.value.message
