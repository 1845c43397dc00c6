"""The URL of each page, and who may see it. A login is a token in a cookie, so revoking it logs out."""

import logging
import re
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote, urljoin, urlsplit

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from sqlalchemy import Connection

from gate.db.connection import DatabaseError
from gate.db.server import jobs
from gate.db.server.repositories import RepositoryRow
from gate.pages.contents import content_at, tabs
from gate.pages.dashboard import Dashboard
from gate.pages.jobs import queue_page
from gate.pages.page import (
    TOP,
    Download,
    Frame,
    Page,
    PageNotFound,
    PageTarget,
    in_repository,
    render,
    security_policy,
    timestamp,
)
from gate.reports.document import Link, Section, Table
from gate.server import auth
from gate.server.context import ServerSettings, Service

LOGIN_S = 30 * 24 * 3600
_HELP = "A private repository's results need a reader's token. Whoever runs this server can make you one."
_UNAVAILABLE = Page("Unavailable", verdicts=[("yellow", "The database does not answer. Try again soon.")])


def router(service: Service) -> APIRouter:
    """Include this router last, since it answers every other URL with a "Not found" page."""
    pages = APIRouter(route_class=_route_with_error_pages(service), include_in_schema=False)
    _add_login(pages, service)
    _add_site(pages, service)
    _add_repository(pages, service)
    _add_fallback(pages, service)
    return pages


def _add_login(routes: APIRouter, service: Service) -> None:
    home = address(service.settings)

    def form(request: Request, after: str, refusal: str = "", status: int = 200) -> Response:
        page = Page("Log in", [Section("", [_HELP])], verdicts=[("red", refusal)] if refusal else [])
        after = _safe_redirect(home, after)
        return html(service.settings, request, page, status=status, template="login", next=after)

    @routes.get("/login")
    def show(request: Request) -> Response:
        return form(request, re.sub("^https?://[^/]*", "", request.headers.get("referer", "")))

    @routes.post("/login")
    async def log_in(request: Request) -> Response:
        if _is_cross_site(request):
            return form(request, "", "That form came from another site. Use this one.", 403)
        fields = dict(parse_qsl((await request.body()).decode(errors="replace")))
        secret, after = fields.get("token", "").strip(), fields.get("next", "")
        if not await run_in_threadpool(auth.reader_of, service, secret):
            return form(request, after, "That token is unknown, revoked, or a runner's.", 403)
        response = RedirectResponse(_safe_redirect(home, after), 303)
        secure = "https" in (request.url.scheme, urlsplit(service.settings.public_url).scheme)
        # Lax, so that a link in a check on GitHub arrives logged in.
        response.set_cookie(
            auth.COOKIE, secret, LOGIN_S, path=home, secure=secure, httponly=True, samesite="lax"
        )
        return response

    @routes.post("/logout")
    def log_out(request: Request) -> Response:
        response = RedirectResponse(home, 303)
        if not _is_cross_site(request):
            response.delete_cookie(auth.COOKIE, path=home)
        return response


def _safe_redirect(home: str, path: str) -> str:
    """Where to go after a login: one of our pages, and never another site."""
    return path if re.fullmatch(re.escape(home) + r"(?:r/|queue)[!-~]*", path) else home


def _is_cross_site(request: Request) -> bool:
    return request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")


def _show(
    service: Service, request: Request, page: Page, status: int = 200, dashboard: Dashboard | None = None
) -> Response:
    reader = token.name if (token := auth.reader(service, request)) else ""
    return html(service.settings, request, page, dashboard=dashboard, reader=reader, status=status)


def _route_with_error_pages(service: Service) -> type[APIRoute]:
    """A route class that answers a missing page or a database error with a page."""

    def not_found(request: Request, why: str) -> Response:
        back: list[str] = [Link.to("See all repositories", TOP)]
        return _show(service, request, Page("Not found", [Section("", [why, *back])]), 404)

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def explained(request: Request) -> Response:
                try:
                    try:
                        return await handle(request)
                    except PageNotFound as missing:
                        return await run_in_threadpool(not_found, request, str(missing))
                except DatabaseError as error:
                    logging.getLogger("gate.server").error("%s", error)
                    return html(service.settings, request, _UNAVAILABLE, status=503)

            return explained

    return Route


def _get(routes: APIRouter, path: str) -> Callable[[Callable[..., Response]], object]:
    return routes.api_route(path, methods=["GET", "HEAD"])


def _add_site(routes: APIRouter, service: Service) -> None:
    @_get(routes, "/")
    def home(request: Request) -> Response:
        visible, token = auth.visible(service, request), auth.reader(service, request)
        with service.database.reading() as connection:
            page = _home_page(connection, visible, logged_in=token is not None)
        return _show(service, request, page)

    @_get(routes, "/queue")
    def waiting(request: Request) -> Response:
        names = [row.name for row in auth.visible(service, request)]
        with service.database.reading() as connection:
            page = queue_page(connection, service.settings.runner_limits, names)
        return _show(service, request, page)


def _home_page(connection: Connection, visible: Sequence[RepositoryRow], *, logged_in: bool) -> Page:
    rows = []
    for row in visible:
        counts = jobs.count_by_state(connection, [row.name], jobs.OPEN)
        link, visibility = in_repository(row.name, row.name), "private" if row.private else "public"
        polled = timestamp(row.polled_s) or "not yet"
        rows.append([link, visibility, f"{counts['leased']:,}", f"{counts['queued']:,}", polled])
    columns = ["Repository", "Visibility", "Jobs running", "Jobs waiting", "Last read from GitHub"]
    table = Table("", columns, rows, "Your token covers none." if logged_in else "None is public.")
    advice: list[str] = [] if logged_in else [Link.to("Log in to see private repositories.", TOP, "login")]
    return Page("Repositories", [Section("", tables=[table]), Section("", advice)])


def _add_repository(routes: APIRouter, service: Service) -> None:
    settings = service.settings

    @_get(routes, "/r/{owner}/{name}")
    def front(request: Request, owner: str, name: str) -> Response:
        return below(request, owner, name, "")

    def below(request: Request, owner: str, name: str, path: str) -> Response:
        if request.url.path.endswith("/") and "/" not in path.rstrip("/"):
            return RedirectResponse(address(settings, "r", owner, name, *filter(None, [path.rstrip("/")])))
        if not (served := auth.readable(service, request, f"{owner}/{name}")):
            raise PageNotFound(
                "There is no such repository, or it is private and needs a login that covers it."
            )
        origin = settings.public_url or str(request.base_url)
        with service.database.reading() as connection:
            dashboard = Dashboard(
                connection=connection,
                repository=served.name,
                github_url=served.url,
                served=served,
                limits=settings.runner_limits,
                url_of=lambda target: urljoin(origin, _address_of(settings, served.name, target)),
            )
            content = content_at(dashboard, _target_of(path), request.query_params)
        if isinstance(content, Download):
            return _download(content)
        return _show(service, request, content, 200 if content.is_found else 404, dashboard)

    _get(routes, "/r/{owner}/{name}/{path:path}")(below)


def _target_of(path: str) -> PageTarget:
    """The name of a card, a benchmark or a run may hold slashes."""
    if below_run := re.fullmatch(r"runs/(.+)/(?:(run\.json)|(failures|cases)/([^/]+))", path, re.S):
        return ("runs", *filter(None, below_run.groups()))
    if path.startswith("badges/cards/"):
        return ("badges", "cards", path.removeprefix("badges/cards/").removesuffix(".svg"))
    return tuple(path.split("/", 1)) if path else ()


def _add_fallback(routes: APIRouter, service: Service) -> None:
    @_get(routes, "/{path:path}")
    def elsewhere(path: str) -> Response:
        if path.startswith("api/"):
            raise HTTPException(404)
        if path.endswith("/"):
            return RedirectResponse(address(service.settings, *filter(None, path.split("/"))))
        raise PageNotFound("There is no page at this address.")


def address(settings: ServerSettings, *path: str) -> str:
    """A path for the browser. A proxy may serve us below a path of its own, which the public URL gives."""
    parts = (quote(part, safe="", errors="replace") for part in path)
    return f"{urlsplit(settings.public_url).path}/{'/'.join(parts)}"


def _address_of(settings: ServerSettings, repository: str, target: PageTarget) -> str:
    if target[:1] == (TOP,):
        return address(settings, *target[1:])
    suffix = ".svg" if target[:2] == ("badges", "cards") else ""
    return address(settings, "r", *repository.split("/"), *target) + suffix


def html(
    settings: ServerSettings,
    request: Request,
    page: Page,
    *,
    dashboard: Dashboard | None = None,
    reader: str = "",
    status: int = 200,
    **extra: str,
) -> Response:
    repository = dashboard.repository if dashboard else ""
    frame = Frame(
        address=partial(_address_of, settings, repository),
        repository=repository,
        github_url=dashboard.github_url if dashboard else "",
        tabs=tabs(dashboard) if dashboard else [Link.to("Queue", TOP, "queue")],
        query=request.query_params,
        reader=reader,
    )
    return HTMLResponse(render(page, frame, **extra), status, _headers())


def _download(file: Download) -> Response:
    """A run file or a case may come from a pull request, so a browser must save it and never show it."""
    plain = re.sub(r"[^\w.+-]", "_", file.name, flags=re.ASCII)
    saving = {} if file.is_shown else {"Content-Disposition": f'attachment; filename="{plain}"'}
    return Response(file.content, headers=_headers() | saving, media_type=file.media_type)


def _headers() -> dict[str, str]:
    return {
        "Content-Security-Policy": f"{security_policy()}; form-action 'self'; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
    }
