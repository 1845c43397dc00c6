import shutil
import socket
import threading
import time
from contextlib import contextmanager

import pytest
import uvicorn
from fastapi.testclient import TestClient

from gate.db.connection import Database, database_url
from tests.support import page_data, toolchains


@pytest.fixture(scope="package")
def migrated(tmp_path_factory):
    Database(database_url(str(path := tmp_path_factory.mktemp("migrated") / "gate.db")))
    return path


@pytest.fixture
def file(migrated, tmp_path):
    return shutil.copyfile(migrated, tmp_path / "gate.db")


@pytest.fixture
def blank(file):
    return page_data.empty(file)


@pytest.fixture(scope="package")
def world(migrated):
    """Shared, so no test may change it."""
    return page_data.filled(shutil.copyfile(migrated, migrated.with_name("filled.db")))


@pytest.fixture
def client(world):
    with client_of(world) as opened:
        yield opened


@pytest.fixture(scope="module")
def browser():
    with toolchains.chromium() as running:
        yield running


def client_of(world):
    return TestClient(world.app, follow_redirects=False)


@contextmanager
def serving(app):
    """Yield the address of the pages on loopback. Nothing talks to GitHub."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
