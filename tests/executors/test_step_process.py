import os
import subprocess
import sys

import pytest

from steptrain.executors import step_process

LOGGING = """
import logging
from steptrain.executors.step_process import enable_info_logging

enable_info_logging()
for name in ("httpx", "httpx2", "urllib3.connectionpool", "botocore.credentials", "mine"):
    logging.getLogger(name).info("info from %s", name)
logging.getLogger("httpx").warning("a warning")
"""


def test_the_log_has_the_users_info_and_none_about_http_requests():
    logged = subprocess.run([sys.executable, "-c", LOGGING], capture_output=True, text=True, check=True).stderr
    assert logged.splitlines() == ["info from mine", "a warning"]


PROBE = """
import subprocess, sys
def main():
    import grpc
    subprocess.run([sys.executable, "-c", "import grpc"], check=True)
"""


@pytest.mark.parametrize("package", ["azure_functions_worker", "proxy_worker"])
def test_the_functions_workers_packages_do_not_hide_the_users(tmp_path, monkeypatch, package):
    worker, user = tmp_path / "worker", tmp_path / "user"
    for folder in (worker, user):
        (folder / "grpc").mkdir(parents=True)
        (folder / "grpc/__init__.py").write_text(f"print({folder.name!r})")
        (folder / "worker.py").touch()
    (worker / package).mkdir()
    (user / "probe.py").write_text(PROBE)
    monkeypatch.setattr(sys, "path", [str(worker), str(worker), str(user), *sys.path])
    environment = step_process.environment(dict(os.environ, PYTHONPATH=f"{worker}{os.pathsep}{user}"))
    assert subprocess.check_output(step_process.command("probe"), env=environment, text=True).split() == ["user"] * 2
