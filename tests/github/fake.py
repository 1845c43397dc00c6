"""A GitHub on loopback, held to GitHub's published schemas in both directions.

    def test_something(github, project):              # import the fixture from this module
        hosted = github.host("team/kernels", project.root)
        number = hosted.open_pull("my-branch", fork=True)
        github.fail("issues/create-comment", 502, after_write=True)
        client = GitHub(github.credentials("app"), api_url=github.url)   # or github.environment("app")
        delivery = hosted.pull_request_event(number)

A request that the schemas refuse gets a 422, and so does one to which the fake has no valid reply, since gate
would retry a 500. Either fails the test, at the next `check` or when the fake closes.
"""

import json
import threading
import time
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from gate.github.transport import from_environment
from tests.github import schemas
from tests.github.hosted import Hosted, user
from tests.github.operations import OPERATIONS, Call, Refusal, found

APP_ID, APP_SLUG = "4242", "kernel-gate"
MODES = ("app", "actions", "personal")
LOGINS = {"app": f"{APP_SLUG}[bot]", "actions": "github-actions[bot]", "personal": "maintainer"}
TOKENS = {"actions": "ghs_of_the_workflow", "personal": "ghp_of_the_maintainer"}


@cache
def app_key():
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


@dataclass
class Fault:
    operation: str
    refusal: Refusal
    after_write: bool
    times: int


class FakeGitHub:
    def __init__(self):
        schemas.routes()
        self.repositories, self.faults, self.violations = {}, [], []
        self.requests = []  # the operation and the status of each
        self.page_size, self.token_life_s = 100, 3600
        self.lock = threading.RLock()  # hold it to make several changes at once
        self._issued = {}  # an installation token's repositories, and when it expires
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.github = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
        self.check()

    def check(self):
        """Call this while waiting for gate, which may never finish after a violation."""
        assert not self.violations, self.violations

    def host(self, name, path, **options):
        self.repositories[name.lower()] = Hosted(name, path, **options)
        return self.repositories[name.lower()]

    def environment(self, mode):
        if mode != "app":
            name = "GITHUB_TOKEN" if mode == "actions" else "GATE_GITHUB_TOKEN"
            return {"GITHUB_API_URL": self.url, name: TOKENS[mode]}
        form = (serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
        key = app_key().private_bytes(serialization.Encoding.PEM, *form).decode()
        return {"GITHUB_API_URL": self.url, "GATE_GITHUB_APP_ID": APP_ID, "GATE_GITHUB_APP_KEY": key}

    def credentials(self, mode):
        return from_environment(self.environment(mode))

    def fail(self, operation, status, *, after_write=False, times=1, message="Scripted", headers=None):
        """The next requests whose operation id starts with `operation` get this. Status 0 hangs up."""
        self.faults.append(Fault(operation, Refusal(status, message, headers), after_write, times))

    def expire_tokens(self):
        self._issued.clear()

    @property
    def writes(self):
        """The operations that changed something, or were meant to."""
        changing = {one["id"] for _, one in schemas.routes() if one["method"] != "GET"}
        return [name for name, _ in self.requests if name in changing and not name.startswith("apps/")]

    def answer(self, method, target, headers, raw):
        """Returns the status, the headers and the body."""
        address, operation = urlsplit(target), {"id": f"{method} {target}"}
        with self.lock:
            try:
                operation, path = self._route(method, address.path)
                query, body = dict(parse_qsl(address.query)), json.loads(raw or "{}")
                self._check(operation, headers, query, body)
                self._scripted(operation["id"], after_write=False)
                result = self._perform(operation["id"], headers, path, query, body)
                self._scripted(operation["id"], after_write=True)
                reply = self._reply(operation, result, address.path, query)
            except Refusal as refusal:
                if refusal.status == 422 and refusal.message != "Scripted":
                    self.violations.append(refusal.message)
                reply = refusal.status, refusal.headers, json.dumps({"message": refusal.message}).encode()
            except Exception as error:
                self.violations.append(repr(error))
                reply = 422, {}, json.dumps({"message": repr(error)}).encode()
            self.requests.append((operation["id"], reply[0]))
            return reply

    def _route(self, method, path):
        for pattern, operation in schemas.routes():
            if operation["method"] == method and (match := pattern.fullmatch(path)):
                return operation, {name: unquote(value) for name, value in match.groupdict().items()}
        raise Refusal(422, f"GitHub's description has no {method} {path}")

    def _check(self, operation, headers, query, body):
        schema, known = operation["request"] or {}, operation["query"]
        wrong = [
            schemas.complaint(schema, body),
            body.keys() - schema.get("properties", {}).keys(),
            query.keys() - known.keys(),
            {value for name, value in query.items() if value not in known.get(name, {}).get("enum", [value])},
            headers.get("X-GitHub-Api-Version") != "2022-11-28" and "the API version is not pinned",
        ]
        if any(wrong):
            raise Refusal(422, f"{operation['id']}: {list(filter(None, wrong))}")

    def _scripted(self, name, *, after_write):
        for fault in self.faults:
            if fault.times > 0 and fault.after_write == after_write and name.startswith(fault.operation):
                fault.times -= 1
                raise fault.refusal

    def _perform(self, name, headers, path, query, body):
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        hosted = self.repositories.get(f"{path.get('owner')}/{path.get('repo')}".lower())
        if name.startswith("apps/"):
            return self._as_app(name, token, hosted, body)
        login = self._login(token, path.get("repo"))
        if name != "users/get-authenticated":
            return OPERATIONS[name](Call(found(hosted), login, path, query, body))
        if login.endswith("[bot]"):
            raise Refusal(403, "Resource not accessible by integration")
        return user(login) | {"user_view_type": "private"}

    def _login(self, token, repository):
        allowed, expires_at_s = self._issued.get(token, ((), 0))
        if expires_at_s > time.time():
            return found(LOGINS["app"] if repository in (None, *(allowed or [repository])) else None)
        if mode := next((mode for mode, known in TOKENS.items() if known == token), None):
            return LOGINS[mode]
        raise Refusal(401, "Bad credentials")

    def _as_app(self, name, token, hosted, body):
        try:
            claims = jwt.decode(token, app_key().public_key(), ["RS256"], issuer=APP_ID)
        except jwt.PyJWTError as error:
            raise Refusal(401, str(error)) from None
        if claims["exp"] > time.time() + 600:
            raise Refusal(401, "'Expiration time' claim ('exp') is too far in the future")
        if name == "apps/get-authenticated":
            return {"id": int(APP_ID), "slug": APP_SLUG, "owner": user("owner")}
        if name == "apps/get-repo-installation":
            return found(hosted and {"id": 7, "account": user("owner")})
        token, expires_at_s = f"ghs_{uuid.uuid4().hex}", time.time() + self.token_life_s
        self._issued[token] = body.get("repositories"), expires_at_s
        return {
            "token": token,
            "expires_at": f"{datetime.fromtimestamp(expires_at_s, UTC):%Y-%m-%dT%H:%M:%SZ}",
        }

    def _reply(self, operation, result, path, query):
        headers, status = {}, int(min(operation["replies"]))
        if isinstance(result, list):
            size, page = min(int(query.get("per_page", 30)), self.page_size), int(query.get("page", 1))
            if page * size < len(result):
                headers["Link"] = f'<{self.url}{path}?per_page={size}&page={page + 1}>; rel="next"'
            total, result = len(result), result[(page - 1) * size : page * size]
            if operation["id"] == "checks/list-for-ref":
                result = {"total_count": total, "check_runs": result}
        return status, headers, schemas.reply(operation["id"], status, json.dumps(result))


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = self.server.github.answer(self.command, self.path, self.headers, raw)
        if status:
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(body),
                **headers,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = _serve

    def log_message(self, *args):
        pass


@pytest.fixture
def github():
    with FakeGitHub() as fake:
        yield fake
