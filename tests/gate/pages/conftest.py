from tests.support.pages import blank, client, file, migrated, world  # noqa: F401
