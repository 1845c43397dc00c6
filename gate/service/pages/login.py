"""Logging in puts a reader's token in a cookie, so revoking the token ends the login."""

import re
from urllib.parse import parse_qsl, urlsplit

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from gate.reports.documents import Section
from gate.service import access
from gate.service.context import Service
from gate.service.pages import rendering
from gate.service.pages.page import Page

LOGIN_S = 30 * 24 * 3600
_HELP = "A private repository's results need a reader's token. Whoever runs this server can make you one."


def add_routes(routes: APIRouter, service: Service) -> None:
    home = rendering.address(service.settings)

    def form(request: Request, after: str, refusal: str = "", status: int = 200) -> Response:
        page = Page("Log in", [Section("", [_HELP])], verdicts=[("red", refusal)] if refusal else [])
        return rendering.html(
            service.settings, request, page, status=status, template="login", next=_own_page(home, after)
        )

    @routes.get("/login")
    def show(request: Request) -> Response:
        return form(request, re.sub("^https?://[^/]*", "", request.headers.get("referer", "")))

    @routes.post("/login")
    async def log_in(request: Request) -> Response:
        if _is_from_elsewhere(request):
            return form(request, "", "That form came from another site. Use this one.", 403)
        fields = dict(parse_qsl((await request.body()).decode(errors="replace")))
        secret, after = fields.get("token", "").strip(), fields.get("next", "")
        if not await run_in_threadpool(access.reader_of, service, secret):
            return form(request, after, "That token is unknown, revoked, or a runner's.", 403)
        response = RedirectResponse(_own_page(home, after), 303)
        secure = "https" in (request.url.scheme, urlsplit(service.settings.public_url).scheme)
        # Lax, so that a link in a check on GitHub arrives logged in.
        response.set_cookie(
            access.COOKIE, secret, LOGIN_S, path=home, secure=secure, httponly=True, samesite="lax"
        )
        return response

    @routes.post("/logout")
    def log_out(request: Request) -> Response:
        response = RedirectResponse(home, 303)
        if not _is_from_elsewhere(request):
            response.delete_cookie(access.COOKIE, path=home)
        return response


def _own_page(home: str, path: str) -> str:
    """Where a login may lead: never to another site."""
    return path if re.fullmatch(re.escape(home) + r"(?:r/|queue)[!-~]*", path) else home


def _is_from_elsewhere(request: Request) -> bool:
    return request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
