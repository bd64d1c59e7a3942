import pytest

from tests.compatibility import release


@pytest.fixture(scope="session")
def release_code(tmp_path_factory):
    return release.unpack(tmp_path_factory.mktemp("release"))
