"""A Ray job's driver. It starts the workers with TorchTrainer, and only they need steptrain's dependencies."""

import json
import os
import sys
import tempfile
import threading
from importlib import metadata
from typing import Any, NamedTuple

from packaging.requirements import Requirement

from steptrain.errors import SettingError
from steptrain.executors.remote.refusals import refusal

JOB_OPTIONS = "STEPTRAIN_RAY_PLAN"


class JobOptions(NamedTuple):
    name: str
    workers: int
    nodes: int | None
    cpus_per_worker: int
    use_gpu: bool
    requirements: list[str]
    deadline_seconds: float


def _is_installed(line: str) -> bool:
    requirement = Requirement(line)
    if requirement.marker is not None and not requirement.marker.evaluate():
        return True
    try:
        present = requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False
    return present and not requirement.extras and not requirement.url  # only pip can check those


def _check_installable(runtime_env: dict[str, list[str]]) -> None:
    """Exit if pip fails. Ray Train would try for ever to start workers in such an environment."""
    import ray

    try:
        ray.get(ray.remote(num_cpus=0, runtime_env=runtime_env)(lambda: None).remote())
    except ray.exceptions.RuntimeEnvSetupError as error:
        print(error, file=sys.stderr)
        sys.exit(refusal(SettingError.code, "requirements: Ray could not install them. The run's log has pip's output"))


def train(options: JobOptions) -> None:
    try:
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
    except ImportError as error:
        message = f'the Ray cluster lacks {error.name}. On its nodes, run `pip install ".[ray]"` in steptrain\'s folder'
        sys.exit(refusal(SettingError.code, message))

    def in_worker() -> None:
        from ray.train import get_context

        from steptrain.executors.remote.work import work

        try:
            work(get_context().get_world_rank())
        except SystemExit:
            raise RuntimeError("the worker could not use the store") from None

    # Building a pip environment on each node is slow, so it is done only if something is missing.
    runtime_env = {} if all(map(_is_installed, options.requirements)) else {"pip": options.requirements}
    if runtime_env:
        _check_installable(runtime_env)
    strategies = {None: "PACK", 1: "STRICT_PACK", options.workers: "STRICT_SPREAD"}
    scaling = ScalingConfig(
        num_workers=options.workers,
        use_gpu=options.use_gpu,
        resources_per_worker={"CPU": options.cpus_per_worker} | ({"GPU": 1} if options.use_gpu else {}),
        placement_strategy=strategies.get(options.nodes, "SPREAD"),
    )
    # The orchestrator retries, from the store's newest checkpoint. Ray Train neither retries nor keeps one.
    once = FailureConfig(max_failures=0)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as unused:
        extra: dict[str, Any] = {"failure_config": once, "worker_runtime_env": runtime_env}  # typed as in Train V1
        run = RunConfig(name=options.name, storage_path=unused, **extra)
        TorchTrainer(in_worker, scaling_config=scaling, run_config=run).fit()


def main() -> None:
    options = JobOptions(**json.loads(os.environ[JOB_OPTIONS]))
    # Ray has no time limit for a job, but it ends a job's workers with its driver.
    limit = threading.Timer(min(options.deadline_seconds, threading.TIMEOUT_MAX), os._exit, [1])
    limit.daemon = True
    limit.start()
    train(options)


if __name__ == "__main__":
    main()
