"""A Ray job's driver: it has TorchTrainer start the workers. Only they need steptrain's dependencies."""

import json
import os
import sys
import tempfile
import threading
from importlib import metadata
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from steptrain.executors.remote.refusals import refusal

PLAN = "STEPTRAIN_RAY_PLAN"


class Plan(NamedTuple):
    name: str
    workers: int
    nodes: int | None
    cpus_per_worker: int
    use_gpu: bool
    requirements: list[str]
    deadline_seconds: float


def is_met(line: str) -> bool:
    requirement = Requirement(line)
    if requirement.marker is not None and not requirement.marker.evaluate():
        return True
    try:
        present = requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False
    return present and not requirement.extras and not requirement.url  # only pip can tell of those


def try_out(runtime_env: dict[str, list[str]]) -> None:
    """Ray Train would try for ever to start workers in an environment that cannot be built."""
    import ray

    try:
        ray.get(ray.remote(num_cpus=0, runtime_env=runtime_env)(lambda: None).remote())
    except ray.exceptions.RuntimeEnvSetupError as error:
        print(error, file=sys.stderr)
        sys.exit(refusal("bad_setting", "requirements: Ray could not install them. The run's log has what pip said"))


def train(plan: Plan) -> None:
    try:
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
    except ImportError as error:
        message = f'the Ray cluster lacks {error.name}. On its nodes, run `pip install ".[ray]"` in steptrain\'s folder'
        sys.exit(refusal("bad_setting", message))

    def in_worker() -> None:
        from ray.train import get_context

        from steptrain.executors.remote.work import work

        try:
            work(get_context().get_world_rank())
        except SystemExit:
            raise RuntimeError("the worker could not use the store") from None

    # Ray builds such an environment once on each node, which takes a while, so only where something is missing.
    installing = {} if all(map(is_met, plan.requirements)) else {"pip": plan.requirements}
    if installing:
        try_out(installing)
    scaling = ScalingConfig(
        num_workers=plan.workers,
        use_gpu=plan.use_gpu,
        resources_per_worker={"CPU": plan.cpus_per_worker} | ({"GPU": 1} if plan.use_gpu else {}),
        placement_strategy={None: "PACK", 1: "STRICT_PACK", plan.workers: "STRICT_SPREAD"}.get(plan.nodes, "SPREAD"),
    )
    # The orchestrator retries, from the store's newest checkpoint. Ray Train neither retries nor keeps one.
    once = FailureConfig(max_failures=0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as unused:
        options: dict[str, Any] = {"failure_config": once, "worker_runtime_env": installing}  # typed as in Train V1
        run = RunConfig(name=plan.name, storage_path=unused, **options)
        TorchTrainer(in_worker, scaling_config=scaling, run_config=run).fit()


def main() -> None:
    plan = Plan(**json.loads(os.environ[PLAN]))
    # Ray has no time limit for a job, but it ends a job's workers with its driver.
    limit = threading.Timer(min(plan.deadline_seconds, threading.TIMEOUT_MAX), os._exit, [1])
    limit.daemon = True
    limit.start()
    train(plan)


if __name__ == "__main__":
    main()
