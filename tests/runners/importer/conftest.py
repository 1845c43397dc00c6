from tests.support.importer import read  # noqa: F401
