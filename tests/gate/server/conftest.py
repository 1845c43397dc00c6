from tests.support.server import database, postgresql, repository, sqlite, start, template, world  # noqa: F401
