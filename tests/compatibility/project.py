"""A user's folder: the code in tests/fixtures/project, a table, photos, and spec files."""

import json
import random
import shutil
from pathlib import Path

from PIL import Image

CPU = {"resources": {"threads": 1, "device": "cpu"}}
# The recipes have 101 samples, so an epoch is seven batches, and the last is short.
POINTS = CPU | {"recipe": "train.py:Points", "epochs": 4, "batch_size": 16, "optimizer": {"lr": 0.02}}
TABLE = CPU | {
    "model": {"name": "mlp", "args": {"hidden": 8, "dropout": 0.1}},
    "data": {"source": "../points.csv", "label_column": "side", "validation": 0.2, "test": 0.2, "normalize": True},
    "epochs": 4,
    "batch_size": 16,
    "optimizer": {"lr": 0.02},
}
PHOTOS = CPU | {
    "model": {"name": "cnn", "args": {"channels": [2, 4], "hidden": 8}},
    "data": {"source": "../photos", "image_size": 16, "validation": 0.2, "normalize": True, "augment": True},
    "epochs": 4,
    "batch_size": 5,
    "optimizer": {"lr": 0.01},
}
# An epoch is an odd number of batches, so a step can end while gradients await their update.
DETERMINED = {
    "entrypoint": "model_def:PointsTrial",
    "hyperparameters": {"global_batch_size": 16, "lr": 0.05},
    "searcher": {"name": "single", "metric": "accuracy", "smaller_is_better": False, "max_length": {"batches": 32}},
    "optimizations": {"aggregation_frequency": 2},
    "min_validation_period": {"batches": 10},
    "resources": {"slots_per_trial": 0},
    "reproducibility": {"experiment_seed": 3},
}
ASHA = {
    "searcher": "adaptive_asha",
    "max_trials": 4,
    "max_concurrent_trials": 2,
    "bracket_rungs": [2],
    "divisor": 2,
    "space": {"optimizer.lr": {"type": "log", "minval": -2.5, "maxval": -1}},
}


def write_project(folder, specs):
    """Return each spec's file, by name. All are written first, so that every run uploads the same code."""
    code = folder / "code"
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "project", code)
    draw = random.Random(0)
    points = [(draw.uniform(-1, 1), draw.uniform(0, 50)) for _ in range(120)]
    rows = [f"{x:.3f},{y:.2f},{'right' if x > 0 else 'left'}" for x, y in points]
    (folder / "points.csv").write_text("\n".join(["x,y,side", *rows]))
    for name, darkest in (("dark", 0), ("light", 100)):
        (folder / "photos" / name).mkdir(parents=True)
        for number in range(15):
            size = (20 + number, 24)
            pixels = bytes(darkest + draw.randrange(150) for _ in range(size[0] * size[1] * 3))
            Image.frombytes("RGB", size, pixels).save(folder / "photos" / name / f"{number}.png")
    files = {name: code / f"{name}.yaml" for name in specs}
    for name, file in files.items():
        file.write_text(json.dumps(specs[name]))
    return files
