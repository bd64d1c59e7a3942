import pytest

from steptrain.host import Host
from steptrain.system.host_config import ACTIVITY_SLOTS, OVERRIDE_PREFIX
from tests.host.driver import KEY, SAMPLE_APP, Driver


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Starts the sample app, on the same database each time unless told otherwise."""
    monkeypatch.setenv("SAMPLE_APP_FOLDER", str(tmp_path))
    hosts = []

    def start(*, slots=4, timeout="00:01:00", database=tmp_path / "home" / "host.db", **options):
        monkeypatch.setenv(OVERRIDE_PREFIX + ACTIVITY_SLOTS, str(slots))
        monkeypatch.setenv(OVERRIDE_PREFIX + "functionTimeout", timeout)
        host = Host(SAMPLE_APP, database, key=KEY, **options)
        hosts.append(host)
        host.start()
        return Driver(host.url, tmp_path, host)

    yield start
    for host in hosts:
        host.stop()
    (tmp_path / "open-all").touch()


@pytest.fixture
def app(launch):
    return launch()
