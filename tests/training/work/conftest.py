from tests.support.trained_runs import desk, letters_run, server, train  # noqa: F401
