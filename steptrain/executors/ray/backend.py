"""Ray as a backend, through the Jobs REST API.

Ray's own client would add 200 MB to a deployment, has no timeouts, and lets RAY_ADDRESS overrule its address.
"""

import hashlib
import json
from typing import Any
from urllib.parse import urlsplit

import requests

from steptrain.errors import InputError, SettingError, UnavailableError
from steptrain.executors.ray.driver import JOB_OPTIONS, JobOptions
from steptrain.executors.remote import package
from steptrain.executors.remote.backend import Backend, JobStatus, Submission
from steptrain.settings import Settings
from steptrain.spec.schema import ResourcesSpec
from steptrain.store import FolderStore
from steptrain.system.network import explain, has_host, is_localhost

ADDRESS = "STEPTRAIN_RAY_ADDRESS"
TOKEN = "STEPTRAIN_RAY_TOKEN"
AUTOSCALES = "STEPTRAIN_RAY_AUTOSCALES"
SHARES_STORE = "STEPTRAIN_RAY_SHARES_STORE"

_ENTRYPOINT = "python -m steptrain.executors.ray.driver"
_TIMEOUT_SECONDS = (5, 30)
_MAX_OUTPUT = 100_000
_RAY_TRAIN = {
    "RAY_TRAIN_V2_ENABLED": "1",
    # What users' code prints and logs goes to the run's log as it is.
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
    # The watcher is an extra process for code that asks about preemption. A step commits regularly instead.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


def from_settings(settings: Settings) -> "RayCluster":
    address, token = (settings.environ.get(name, "").strip() for name in (ADDRESS, TOKEN))
    if not address:
        raise SettingError(
            f"resources.executor is ray, and the host has no {ADDRESS}. Set it to the address of the cluster's "
            "dashboard, such as http://127.0.0.1:8265",
            field=ADDRESS,
        )
    address = address if "://" in address else f"http://{address}"
    if not has_host(address) or urlsplit(address).scheme not in {"http", "https"} or urlsplit(address).query:
        raise SettingError(f"{ADDRESS} must be the http:// or https:// address of Ray's dashboard", field=ADDRESS)
    if not (token.isascii() and token.isprintable()):
        raise SettingError(f"{TOKEN} has characters that no token has. Copy it again", field=TOKEN)
    if not is_localhost(address) and isinstance(settings.store, FolderStore) and not settings.is_on(SHARES_STORE):
        raise SettingError(
            "STEPTRAIN_STORE is a folder on this machine, and the Ray cluster is on another. Use Blob Storage, as in "
            f"STEPTRAIN_STORE=blob:steptrain, or set {SHARES_STORE}=1 if every node has that folder at the same path",
            field="STEPTRAIN_STORE",
        )
    return RayCluster(address.rstrip("/"), token, autoscales=settings.is_on(AUTOSCALES))


class RayCluster(Backend):
    title = "Ray"
    poll_seconds = 1.0

    def __init__(self, address: str, token: str, *, autoscales: bool) -> None:
        self._address, self._token, self._autoscales = address, token, autoscales

    def check(self, resources: ResourcesSpec) -> None:
        answer = self._json(self._call("GET", "/api/v0/nodes?limit=10000"))
        try:
            nodes = [node["resources_total"] for node in answer["data"]["result"]["result"] if node["state"] == "ALIVE"]
        except (LookupError, TypeError):
            raise self._not_ray() from None
        gpus, cpus = (int(sum(node.get(name, 0) for node in nodes)) for name in ("GPU", "CPU"))
        for field, what, needed, present in (
            ("gpus", "GPUs", resources.processes * resources.needs_gpus, gpus),
            ("nodes", "nodes", resources.nodes or 1, len(nodes)),
            ("workers", "CPUs", resources.processes * (resources.threads or 1), cpus),
        ):
            if needed > present and not self._autoscales:
                raise InputError(
                    f"resources.{field}: the run needs {needed} {what}, and the Ray cluster has {present}. Ask for "
                    f"fewer or, if the cluster grows on demand, set {AUTOSCALES}=1 on the host",
                    field=f"resources.{field}",
                )

    def submit(self, submission: Submission) -> None:
        resources = submission.resources
        options = JobOptions(
            name=submission.name,
            workers=resources.processes,
            nodes=resources.nodes,
            cpus_per_worker=resources.threads or 1,
            use_gpu=resources.needs_gpus,
            requirements=submission.requirements,
            deadline_seconds=submission.queue_seconds + submission.timeout_seconds,
        )
        variables = {**submission.environment, **_RAY_TRAIN, JOB_OPTIONS: json.dumps(options._asdict())}
        if not options.use_gpu:  # or `device: auto` would take one that Ray has given to another job
            variables["CUDA_VISIBLE_DEVICES"] = ""
        body = {
            "submission_id": submission.name,
            "entrypoint": _ENTRYPOINT,
            "runtime_env": {"working_dir": self._upload(), "env_vars": variables},
            "metadata": {"steptrain_run": submission.run_id, "steptrain_name": submission.run_name},
        }
        response = self._call("POST", "/api/jobs/", json=body)
        # A name that is taken is answered with 500, like any other error.
        if not response.ok and self.status(submission.name).phase == "absent":
            raise UnavailableError(f"the Ray cluster ({ADDRESS}) did not take the job: {response.status_code}")

    def status(self, name: str) -> JobStatus:
        response = self._call("GET", f"/api/jobs/{name}")
        if response.status_code == 404:
            return JobStatus("absent")
        job = self._json(response)
        status = str(job.get("status"))
        first_line = f"{status}: {job.get('message') or ''}".partition("\n")[0]
        detail = self._masked(first_line.partition(", last available")[0])
        return JobStatus("ended" if status in {"STOPPED", "SUCCEEDED", "FAILED"} else "live", detail)

    def stop(self, name: str) -> None:
        if (response := self._call("POST", f"/api/jobs/{name}/stop")).status_code != 404:
            self._json(response)

    def output(self, name: str) -> str:
        return self._masked(str(self._json(self._call("GET", f"/api/jobs/{name}/logs")).get("logs"))[-_MAX_OUTPUT:])

    def _upload(self) -> str:
        archive = package.archive()
        name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:32]}.zip"
        path = f"/api/packages/gcs/{name}"
        if not self._call("GET", path).ok and not (response := self._call("PUT", path, data=archive)).ok:
            raise UnavailableError(f"the Ray cluster ({ADDRESS}) did not take the code: {response.status_code}")
        return f"gcs://{name}"

    def _call(self, method: str, path: str, **options: Any) -> requests.Response:
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        try:
            response = requests.request(
                method,
                self._address + path,
                headers=headers,
                timeout=_TIMEOUT_SECONDS,
                allow_redirects=False,
                **options,
            )
        except requests.RequestException as error:
            message = f"the Ray cluster that {ADDRESS} names cannot be reached: {explain(error)}"
            raise UnavailableError(message, field=ADDRESS) from None
        if response.status_code in {401, 403}:
            problem = f"refuses the token in {TOKEN}" if self._token else f"wants a token, and {TOKEN} is not set"
            raise SettingError(f"the Ray cluster {problem}. Give the cluster's own RAY_AUTH_TOKEN", field=TOKEN)
        return response

    def _json(self, response: requests.Response) -> dict[str, Any]:
        if response.status_code == 429 or response.status_code >= 500:
            raise UnavailableError(f"the Ray cluster ({ADDRESS}) answered {response.status_code}", field=ADDRESS)
        try:
            body = response.json()
        except ValueError:
            body = None
        if response.status_code != 200 or not isinstance(body, dict):
            raise self._not_ray()
        return body

    def _not_ray(self) -> SettingError:
        return SettingError(
            f"what answers at {ADDRESS} is not Ray's dashboard, whose port is often 8265", field=ADDRESS
        )

    def _masked(self, text: str) -> str:
        for private in filter(None, (self._token, urlsplit(self._address).netloc)):
            text = text.replace(private, "***")
        return text
