import socket
import threading
import time
from contextlib import contextmanager

import pytest
import uvicorn
from fastapi.testclient import TestClient

from gate.service.app import create_app
from tests.pages import world as worlds


@pytest.fixture(scope="package")
def world(tmp_path_factory):
    """Shared, so no test may change it."""
    return worlds.filled(tmp_path_factory.mktemp("pages") / "gate.db")


@pytest.fixture
def client(world):
    return client_of(world)


def client_of(world):
    return TestClient(create_app(world.service), follow_redirects=False)


@contextmanager
def serving(service):
    """Yield the address of the pages on loopback. Nothing talks to GitHub."""
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, lifespan="off"))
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
