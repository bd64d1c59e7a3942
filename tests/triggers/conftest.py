from tests.support.unsynced import unsynced  # noqa: F401
