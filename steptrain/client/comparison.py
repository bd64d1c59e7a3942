"""Several runs side by side: the settings in which they differ, and their results."""

from steptrain.client.connection import Json
from steptrain.client.display import shown_status
from steptrain.errors import InputError
from steptrain.spec.changes import differences, in_effect, leaves


def compare(runs: list[Json]) -> Json:
    """Each list in the answer has one value for each run, in order, and None where a run has none."""
    if len(runs) < 2:
        raise InputError("name at least two different runs to compare", field="id")
    results = [_results(run) for run in runs]
    found = dict.fromkeys(name for each in results for name in each)
    names = sorted(found, key=lambda name: (name == "training loss", name.startswith("best ")))
    return {
        "runs": [run["id"] for run in runs],
        "status": [shown_status(run) for run in runs],
        "settings": differences(*map(_settings, runs)),
        "results": {name: [each.get(name) for each in results] for name in names},
        "epochs": [run["result"]["total_epochs"] if run["result"] else run["progress"]["epoch"] for run in runs],
        "batches": [run["progress"]["batches_done"] for run in runs],
        "compute_seconds": [run["progress"]["compute_seconds"] for run in runs],
        "weights_sha256": [run["result"] and run["result"]["weights_sha256"] for run in runs],
    }


def _settings(run: Json) -> Json:
    """By dotted key. A search's results are its winner's, which did not train with the spec's value of a varied key."""
    return dict(leaves(in_effect(run["spec"]))) | dict(run.get("varied", {}))


def _results(run: Json) -> dict[str, float | None]:
    result = run["result"] or {}
    scores = {
        f"{split} {name}": value
        for split, means in result.get("metrics", {}).items()
        for name, value in means.items()
        if isinstance(value, int | float)
    }
    if best := run.get("monitored"):
        scores[f"best {best['metric']}"] = best["value"]
    return scores | {"training loss": result.get("final_loss", run["progress"]["loss"])}
