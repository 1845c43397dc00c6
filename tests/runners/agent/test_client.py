"""What the client makes of replies that a proxy in front of the server may give."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from gate.engine.errors import InfrastructureError
from gate.runners.agent.client import (
    MAX_PAUSE_S,
    Client,
    LeaseLost,
    Misdirected,
    Revoked,
    ServerRefused,
    backoff,
)
from tests.support.agent import in_background, lease_of, spec_of


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (200, InfrastructureError),
        (307, InfrastructureError),
        (401, Revoked),
        (405, Misdirected),
        (409, LeaseLost),
        (413, ServerRefused),
        (502, InfrastructureError),
    ],
)
def test_only_204_means_that_the_server_has_the_result(status, error, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login someone password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    seen = []

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append((self.path, self.headers["Authorization"], self.rfile.read(5)))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Proxy) as server, pytest.raises(error) as raised:
        in_background(server.handle_request)
        Client(f"http://127.0.0.1:{server.server_port}", "mine").deliver(
            lease_of(spec_of("1" * 40)), b'"mine"'
        )

    # The token is in the header, and never in the result.
    assert raised.type is error and seen == [("/api/leases/lease-1/result", "Bearer mine", b'"***"')]


def test_pauses_grow_to_a_limit():
    first, _, third, *_, last = (backoff(1)(SimpleNamespace(attempt_number=n)) for n in range(1, 2000))
    assert first < 2 < third < 6 < last <= 1.25 * MAX_PAUSE_S
