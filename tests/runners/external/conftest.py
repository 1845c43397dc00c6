from tests.support.external import commands  # noqa: F401
