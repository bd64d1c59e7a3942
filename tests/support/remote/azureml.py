"""A stand-in for an Azure ML workspace, over TLS on loopback, which keeps its files in Azurite and runs its jobs.

Jobs follow mfe.json of 2025-01-01-preview in Azure/azure-rest-api-specs. Uploads, environments, clusters and sizes
follow the examples of 2024-10-01 there. The workspace, the search for code by hash and the run history follow the
SDK's generated clients. The specification gives no error codes or messages, so those are not taken from it.
It has no datastores, so nothing can ask it for an account key.
"""

import ipaddress
import json
import re
import ssl
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from azure.core.credentials import AccessToken
from azure.storage.blob import BlobServiceClient, generate_container_sas
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from ruamel.yaml import YAML

from tests.support.azurite import ACCOUNT, KEY
from tests.support.remote.azureml_nodes import Nodes

SUBSCRIPTION = "0a1b2c3d-0000-4000-8000-00000000cafe"
TOKEN = "a-token-that-guards-nothing"
PROVIDER = "providers/Microsoft.MachineLearningServices"
GROUP = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/lab"
WORKSPACE = f"{GROUP}/{PROVIDER}/workspaces/bench"
ENDED = {"Completed", "Failed", "Canceled"}

_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9\-_]{0,254}")
_CLUSTERS = {"cpu": ("STANDARD_DS3_V2", 2), "gpu": ("STANDARD_NC64AS_T4_V3", 4)}
_SIZES = [{"name": "Standard_DS3_v2", "gpus": 0}, {"name": "Standard_NC64as_T4_v3", "gpus": 4}]
_CREATED = {"systemData": {"createdAt": "2030-01-01T00:00:00Z", "createdByType": "Application"}}


class Credential:
    def get_token(self, *_scopes, **_options):
        return AccessToken(TOKEN, int(time.time()) + 3600)


def error(status, code, message="", **headers):
    return status, {"error": {"code": code, "message": message}}, headers


class StandIn:
    """`intercept(method, path)` may answer in its place. Jobs stay queued unless `runs_jobs` is set."""

    def __init__(self, folder, azurite):
        self.nodes, self._threads, self._lock = Nodes(folder / "nodes"), [], threading.Lock()
        self._blobs = BlobServiceClient.from_connection_string(azurite.connection_string)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate := _write_certificate(folder / "loopback.pem"))
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"https://127.0.0.1:{self._server.server_port}"
        self.sdk_environ = {"AZUREML_DEV_URL_MFE": self.url, "REQUESTS_CA_BUNDLE": str(certificate)}
        self.settings = {
            "STEPTRAIN_AZUREML_SUBSCRIPTION": SUBSCRIPTION,
            "STEPTRAIN_AZUREML_RESOURCE_GROUP": "lab",
            "STEPTRAIN_AZUREML_WORKSPACE": "bench",
            "STEPTRAIN_AZUREML_COMPUTE": "cpu",
        }
        self.reset()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_exception):
        self.reset()
        self._server.shutdown()
        self._server.server_close()

    def reset(self):
        for job in getattr(self, "jobs", {}).values():
            job["status"] = "CancelRequested"
        while self._threads:
            self._threads.pop().join()
        self.jobs, self.assets, self.details, self.requests = {}, {}, {}, []
        self.intercept, self.runs_jobs, self.has_identity = lambda _method, _path: None, False, True
        self._put_asset({"properties": {"image": "ready"}}, "environments", "ready", "1")

    def answer(self, method, target, headers, body):
        path, query = urlsplit(target).path, dict(parse_qsl(urlsplit(target).query))
        self.requests.append((method, path))
        if path == "/discovery":
            return 200, {"api": self.url}
        if answer := self.intercept(method, path):
            return answer
        if headers["Authorization"] != f"Bearer {TOKEN}":
            return error(401, "InvalidAuthenticationToken")
        if found := re.fullmatch(f"/history/v1.0{WORKSPACE}/runs/([^/]+)/details", path):
            return (200, self.details.get(found[1], {})) if found[1] in self.jobs else error(404, "UserError")
        if "api-version" not in query:
            return error(400, "MissingApiVersionParameter")
        if path == f"/subscriptions/{SUBSCRIPTION}/{PROVIDER}/locations/westeurope/vmSizes":
            return 200, {"value": _SIZES}
        for prefix, code in [
            (f"/subscriptions/{SUBSCRIPTION}", "SubscriptionNotFound"),
            (GROUP, "ResourceGroupNotFound"),
            (WORKSPACE, "ResourceNotFound"),
        ]:
            if not f"{path}/".startswith(f"{prefix}/"):
                return error(404, code, f"{path} was not found")
        with self._lock:
            return self._route(method, path.removeprefix(WORKSPACE).split("/")[1:], query, body)

    def _route(self, method, parts, query, body):
        match method, *parts:
            case ["GET"]:
                properties = {"discoveryUrl": f"{self.url}/discovery"}
                return 200, {"id": WORKSPACE, "name": "bench", "location": "westeurope", "properties": properties}
            case "GET", "computes", name if name in _CLUSTERS:
                return 200, self._cluster(name, *_CLUSTERS[name])
            case "GET", "codes", _, "versions":
                hashed = [(each["properties"].get("properties", {}), each) for each in self.assets.values()]
                return 200, {"value": [each for known, each in hashed if known.get("hash_sha256") == query["hash"]]}
            case "POST", "codes", _, "versions", _, "startPendingUpload":
                address, signature = self._new_container("rcwl")
                credential = {"credentialType": "SAS", "sasUri": f"{address}?{signature}"}
                return 200, {"blobReferenceForConsumption": {"blobUri": address, "credential": credential}}
            case "PUT", "codes" | "environments" as kind, name, "versions", version:
                return 201, self._put_asset(body, kind, name, version)
            case "GET", "codes" | "environments", *_ if (key := "/".join([WORKSPACE, *parts])) in self.assets:
                return 200, self.assets[key]
            case "PUT", "jobs", name:
                return self._put_job(name, body["properties"])
            case "GET", "jobs", name if name in self.jobs:
                return 200, self._job(name)
            case "POST", "jobs", name, "cancel" if name in self.jobs:
                if (job := self.jobs[name])["status"] in ENDED:
                    return error(400, "UserError", "The job has ended")
                job["status"] = "CancelRequested" if job["status"] in {"Preparing", "Running"} else "Canceled"
                return 202, None, {"Location": f"{self.url}/operations/{name}", "Retry-After": "10"}
        return error(404, "UserError", "Not found")

    def _cluster(self, name, size, nodes):
        machines = {"vmSize": size, "vmPriority": "Dedicated", "scaleSettings": {"maxNodeCount": nodes}}
        properties = {"computeType": "AmlCompute", "provisioningState": "Succeeded", "properties": machines}
        cluster = {"id": f"{WORKSPACE}/computes/{name}", "name": name, "location": "westeurope"}
        identity = {"identity": {"type": "SystemAssigned"}} if self.has_identity else {}
        return cluster | identity | {"properties": properties}

    def _put_asset(self, body, kind, name, version):
        key = f"{WORKSPACE}/{kind}/{name}/versions/{version}"
        return self.assets.setdefault(key, {"id": key, "name": version, "properties": body["properties"]} | _CREATED)

    def _put_job(self, name, job):
        job = {key: value for key, value in job.items() if value is not None}
        if name in self.jobs:
            return error(400, "UserError", "A job was found, but its properties cannot be changed")
        if not (_NAME.fullmatch(name) and _NAME.fullmatch(job["experimentName"])):
            return error(400, "UserError", "A name may have only letters, numbers, underscores and dashes")
        if not {job["codeId"], job["environmentId"]} <= self.assets.keys() or "${{" in json.dumps(job):
            return error(400, "UserError", f"A reference of {WORKSPACE}/jobs/{name} cannot be resolved")
        self.jobs[name] = job | {"status": "Preparing" if self.runs_jobs else "Queued"}
        if self.runs_jobs:
            self._threads.append(threading.Thread(target=self._run, args=[name, self.jobs[name]]))
            self._threads[-1].start()
        return 201, self._job(name)

    def _job(self, name):
        return {"id": f"{WORKSPACE}/jobs/{name}", "name": name, "properties": dict(self.jobs[name])} | _CREATED

    def _run(self, name, job):
        conda = YAML(typ="safe").load(
            self.assets[job["environmentId"]]["properties"].get("condaFile", "dependencies: []")
        )
        pip = [line for each in conda["dependencies"] if isinstance(each, dict) for line in each["pip"]]
        image, build_log = self.nodes.image(job["environmentId"], pip)
        logs, problem = {"azureml-logs/20_image_build_log.txt": build_log}, "Image build failed. See its log."
        if image is not None:
            with self._lock:
                job["status"] = "Running" if job["status"] == "Preparing" else job["status"]
            # The SDK joins the container's name to the host's, and so drops the account from Azurite's path.
            uri = self.assets[job["codeId"]]["properties"]["codeUri"]
            container = self._blobs.get_container_client(uri.rstrip("/").rpartition("/")[2])
            code = {path: container.download_blob(path).readall() for path in container.list_blob_names()}
            exit_code, printed = self.nodes.run(name, job, image, code, lambda: job["status"] == "CancelRequested")
            logs, problem = logs | printed, exit_code and f"A process exited with status code {exit_code}."
        self.end(name, problem, logs)

    def end(self, name, problem, logs):
        address, signature = self._new_container("r")
        for path, data in logs.items():
            self._blobs.get_blob_client(address.rpartition("/")[2], path).upload_blob(data)
        files = {path: f"{address}/{path}?{signature}" for path in logs}
        failure = {"error": {"error": {"code": "UserError", "message": problem}}} if problem else {}
        with self._lock:
            job, self.details[name] = self.jobs[name], {"runId": name, "logFiles": files} | failure
            job["status"] = "Canceled" if job["status"] == "CancelRequested" else "Failed" if problem else "Completed"

    def _new_container(self, permission):
        container = self._blobs.create_container(str(uuid.uuid4()))
        expiry = datetime.now(UTC) + timedelta(hours=1)
        return container.url, generate_container_sas(
            ACCOUNT, container.container_name, KEY, permission=permission, expiry=expiry
        )


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def respond(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        status, document, *more = self.server.stand_in.answer(self.command, self.path, self.headers, body)
        data = b"" if document is None else json.dumps(document).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **dict(*more)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_POST = respond

    def log_message(self, *_arguments):
        pass


def _write_certificate(path):
    """The SDK sends a token only over TLS."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "loopback")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + certificate.public_bytes(pem))
    return path
