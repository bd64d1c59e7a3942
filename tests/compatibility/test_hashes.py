"""Today's code trains to the very weights that the release does: from the start, and from the release's checkpoints.

One case alone: pytest tests/compatibility/test_hashes.py -k two_workers_batchnorm
"""

import shutil
from pathlib import Path

import pytest

from tests.compatibility.project import ASHA, CPU, DETERMINED, PHOTOS, POINTS, TABLE, write_project
from tests.compatibility.release import ROOT, Version, as_then

pytestmark = pytest.mark.slow

# 6,000 samples, so the last batch of an epoch is short.
MLP = CPU | {
    "model": {"name": "mlp", "args": {"hidden": 16, "dropout": 0.2}},
    "data": "mnist-sample",
    "epochs": 2,
    "batch_size": 110,
}
CNN = MLP | {"model": {"name": "cnn", "args": {"channels": [4, 8], "hidden": 16}}}
VALIDATED = MLP | {"data": {"source": "mnist-sample", "validation": 0.1}}
NET = MLP | {"model": "train.py:Net"}


def on(spec, **resources):
    return spec | {"resources": CPU["resources"] | resources}


# Cases that can share a warm step process stand together.
CASES = {
    "cnn_adamw": CNN | {"optimizer": {"name": "adamw", "lr": 0.003, "weight_decay": 0.1}, "seed": 7},
    "cnn_plain_layout": on(CNN, layout="plain"),
    "cnn_bf16": CNN | {"precision": "bf16", "batches": 20},
    "mlp_sgd": MLP | {"optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9, "nesterov": True}},
    "mlp_fp16": MLP | {"precision": "fp16", "batches": 20},
    "two_threads": on(CNN, threads=2) | {"batches": 20},
    "cosine_warmup": MLP | {"schedule": {"name": "cosine", "warmup_epochs": 0.3, "min_lr": 1e-5}},
    "one_cycle": MLP | {"schedule": "one-cycle", "batches": 80},
    "step_schedule": MLP | {"schedule": {"name": "step", "gamma": 0.5}},
    "plateau": TABLE | {"schedule": {"name": "plateau", "patience": 0}, "monitor": {"metric": "loss", "mode": "max"}},
    "clipping": MLP | {"clip_norm": 0.2},
    "micro_batches": MLP | {"micro_batch_size": 48, "clip_norm": 0.5},
    "early_stopping": VALIDATED
    | {
        "epochs": 9,
        "monitor": {"metric": "accuracy", "every_batches": 20},
        "early_stopping": {"patience": 2, "min_delta": 0.5},
    },
    "augmentation": CNN | {"data": {"source": "mnist-sample", "augment": True, "normalize": True, "drop_last": True}},
    "packed_table": TABLE,
    "packed_images": PHOTOS,
    "search_asha": VALIDATED | {"batches": 60, "search": ASHA},
    "search_tpe": TABLE | {"epochs": 1, "search": {"searcher": "tpe", "max_trials": 10, "space": ASHA["space"]}},
    "own_model": NET,
    "frozen_layers": NET | {"model": {"name": "train.py:Net", "freeze": ["features"]}},
    "loader_workers": POINTS | {"data": {"loader_workers": 2}},
    "recipe_scheduler": POINTS | {"recipe": "train.py:Scheduled"},
    "recipe_train_batch": POINTS | {"recipe": "train.py:OwnUpdate"},
    "determined_trial": DETERMINED,
    "two_workers_batchnorm": on(NET, workers=2),
    "two_workers_micro_batches": on(POINTS, workers=2) | {"micro_batch_size": 5, "clip_norm": 0.5},
    "three_workers": on(VALIDATED, workers=3) | {"model": CNN["model"], "batches": 60},
    # 28 MB of gradients, which are reduced in several buffers.
    "three_workers_large": on(MLP, workers=3) | {"model": {"name": "mlp", "args": {"hidden": 9000}}, "batches": 20},
}
CARELESS = {
    "careless_recipe": POINTS | {"recipe": "careless.py:Careless"},
    "careless_trial": DETERMINED | {"entrypoint": "careless_trial:CarelessTrial"},
}


@pytest.fixture(scope="module")
def spec_files(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"), CASES | CARELESS)


@pytest.fixture(scope="module")
def release(release_code, tmp_path_factory):
    with Version(release_code, tmp_path_factory.mktemp("then")) as host:
        yield host


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    with Version(ROOT, tmp_path_factory.mktemp("now")) as host:
        yield host


def settings(spec):
    """Steps that end inside epochs, with every checkpoint kept."""
    is_long = spec.get("batch_size") == MLP["batch_size"] and spec.get("batches") != 20
    own = ["resources.threads=1"] if "entrypoint" in spec else []
    return [f"step.batches={37 if is_long else 9}", "checkpoint.keep_last=100", *own]


def result_keys(host, run_id):
    """The keys that each activity gave."""
    calls = [event for event in host.history(run_id) if event["EventType"] == "TaskCompleted"]
    assert calls
    return {(call["FunctionName"], key) for call in calls for key in call["Result"]}


def adopt(release, today):
    """Copy the release's runs and uploads into today's store, beside those that are there."""
    for folder in ("runs", "uploads", "ids"):
        if (release.home.store / folder).exists():
            shutil.copytree(
                release.home.store / folder,
                today.home.store / folder,
                dirs_exist_ok=True,
                copy_function=lambda source, target: Path(target).exists() or shutil.copy(source, target),
            )


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_the_releases(case, spec_files, release, today):
    is_search = "search" in CASES[case]
    old = case.replace("_", "-")
    new = old if is_search else f"{old}-new"  # a search's result names a trial by its id
    release.run(spec_files[case], old, *settings(CASES[case]))
    today.run(spec_files[case], new, *settings(CASES[case]))
    expected = release.numbers(old)
    assert as_then(today.numbers(new), expected) == expected, "a new run differs"
    assert result_keys(today, new) >= result_keys(release, old)

    if not is_search:  # test_old_homes.py goes on with one of the release's searches
        assert_continues_alike(release, today, old, expected)


@pytest.mark.parametrize("case", CARELESS)
def test_a_run_that_the_release_could_not_resume_exactly_ends_as_it_would_have(case, spec_files, release, today):
    old = case.replace("_", "-")
    release.run(spec_files[case], old, *settings(CARELESS[case]))
    assert_continues_alike(release, today, old, release.numbers(old), kind="step")
    assert today.show(f"{old}-fork")["exactness"]["status"] == "broken"


def assert_continues_alike(release, today, old, expected, kind=None):
    adopt(release, today)
    kept = [each for each in today.records(old, "checkpoints") if kind in (None, each["kind"])]
    first, *later = sorted(kept, key=lambda each: each["batch"])
    assert later
    today.control(old, f"fork?id={old}-fork", {"checkpoint": first["id"]}, status=201)
    result = as_then(today.await_end(f"{old}-fork")["result"], expected["result"])
    assert result == expected["result"], "a run from the release's checkpoint differs"
