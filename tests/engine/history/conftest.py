from tests.support.history import record  # noqa: F401 (a fixture)
