import subprocess
import sys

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
