from tests.support.importer import read, refusal  # noqa: F401
