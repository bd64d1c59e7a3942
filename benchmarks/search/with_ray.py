"""examples/search.yaml on Ray Tune's ASHA: the same twenty trials and rungs, with one core for each trial.

python -m benchmarks.search.with_ray plain|tuned
"""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
import torch
from ray import tune
from torch.utils.data import DataLoader, Subset

from benchmarks.speed.contenders.plain import mnist
from benchmarks.speed.race import ROOT
from models.mlp import Net
from steptrain.search.searchers import brackets_of
from steptrain.spec import parse_spec
from steptrain.spec.files import read_spec_file
from steptrain.spec.space import Space
from steptrain.system.machine import usable_cores

HELD_OUT = 6000


def batches(data: Any, indices: torch.Tensor, size: int, tuned: bool) -> Iterator[Any]:
    if not tuned:
        return iter(DataLoader(Subset(data, indices.tolist()), batch_size=size))
    return ((data.data[part] / 255, data.targets[part]) for part in indices.split(size))


def accuracy(model: torch.nn.Module, data: Iterator[Any]) -> float:
    with torch.no_grad():
        return torch.cat([model(images).argmax(1) == labels for images, labels in data]).double().mean().item()


def train(config: dict[str, Any], rungs: list[int], tuned: bool, folder: Path) -> None:
    torch.manual_seed(0)
    data, trial = mnist(train=True), config["trial"]
    model = Net(hidden=[trial["model.args.hidden"]])
    optimizer = torch.optim.Adam(model.parameters(), trial["optimizer.lr"], fused=tuned or None)
    epochs = (batches(data, HELD_OUT + torch.randperm(len(data) - HELD_OUT), 64, tuned) for _ in itertools.count())
    for done, (images, labels) in enumerate(itertools.chain.from_iterable(epochs), 1):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if done in rungs:
            torch.save(model.state_dict(), file := folder / f"{tune.get_context().get_trial_id()}.pt")
            score = accuracy(model, batches(data, torch.arange(HELD_OUT), 256, tuned))
            tune.report({"batches": done, "accuracy": score, "weights": str(file)})
        if done == rungs[-1]:
            return


def main() -> None:
    spec, tuned = parse_spec(read_spec_file(ROOT / "examples" / "search.yaml")), sys.argv[1] == "tuned"
    space, rungs = Space(spec.search.space), brackets_of(spec)[0].rungs
    trials = [space.values(space.drawn(spec.seed, number)) for number in range(1, spec.search.max_trials + 1)]
    ray.init(num_cpus=usable_cores(), include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    scheduler = tune.schedulers.ASHAScheduler("batches", max_t=rungs[-1], grace_period=rungs[0], reduction_factor=4)
    tuner = tune.Tuner(
        tune.with_parameters(train, rungs=rungs, tuned=tuned, folder=Path.cwd()),
        param_space={"trial": tune.grid_search(trials)},
        tune_config=tune.TuneConfig(metric="accuracy", mode="max", scheduler=scheduler, reuse_actors=tuned),
        run_config=tune.RunConfig(storage_path=str(Path.cwd()), verbose=0),
    )
    with contextlib.redirect_stdout(sys.stderr):
        best = tuner.fit().get_best_result()
    model, test = Net(hidden=[best.config["trial"]["model.args.hidden"]]), mnist(train=False)
    model.load_state_dict(torch.load(best.metrics["weights"]))
    print(json.dumps({"accuracy": accuracy(model, batches(test, torch.arange(len(test)), 256, tuned))}))


if __name__ == "__main__":
    main()
