from tests.support.history import record  # noqa: F401
from tests.support.pages import blank, browser, client, file, migrated, world  # noqa: F401
