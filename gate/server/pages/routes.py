"""The URL of each page, and who may see it. A login is a token in a cookie, so revoking it logs out."""

import logging
import re
from collections.abc import Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import parse_qsl, urljoin, urlsplit

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute

from gate.db.connection import DatabaseError
from gate.db.server import repositories as stored
from gate.db.server.repositories import RepositoryRow
from gate.engine.records import Run
from gate.reports.document import Link, Section
from gate.server import auth
from gate.server.context import Service
from gate.server.pages import commits, history, lookups, queue, runs
from gate.server.pages.page import Page, PageNotFound, address, attachment, html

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
    routes = queue.monitoring_router(service)
    routes.include_router(pages)
    return routes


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


def _show(service: Service, request: Request, page: Page, status: int = 200) -> Response:
    token = auth.reader(service, request)
    return html(service.settings, request, page, reader=token.name if token else "", status=status)


def _route_with_error_pages(service: Service) -> type[APIRoute]:
    """A route class that answers a missing page or a database error with a page."""

    def not_found(request: Request, why: str) -> Response:
        back: list[str] = [Link.to("See all repositories", "")]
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
            page = commits.home_page(connection, visible, logged_in=token is not None)
        return _show(service, request, page)

    @_get(routes, "/queue")
    def waiting(request: Request) -> Response:
        names = [row.name for row in auth.visible(service, request)]
        with service.database.reading() as connection:
            page = queue.queue_page(connection, service.settings, names)
        return _show(service, request, page)


def _add_repository(routes: APIRouter, service: Service) -> None:
    def readable(request: Request, owner: str, name: str) -> RepositoryRow:
        if repository := auth.readable(service, request, f"{owner}/{name}"):
            return repository
        raise PageNotFound("There is no such repository, or it is private and needs a login that covers it.")

    ReadableRepository = Annotated[RepositoryRow, Depends(readable)]

    def stored_run(repository: ReadableRepository, run_id: str) -> Run:
        with service.database.reading() as connection:
            if run := lookups.run(connection, repository.name, run_id):
                return run
        raise PageNotFound("This repository has no such run.")

    RequestedRun = Annotated[Run, Depends(stored_run)]

    @_get(routes, "/r/{owner}/{name}")
    def matrix(request: Request, repository: ReadableRepository) -> Response:
        return _show(service, request, commits.repository_page(service, repository.name))

    @_get(routes, "/r/{owner}/{name}/commits/{sha:path}")
    def commit(request: Request, repository: ReadableRepository, sha: str) -> Response:
        return _show(service, request, commits.commit_page(service, repository.name, sha))

    @_get(routes, "/r/{owner}/{name}/cards/{card:path}")
    def card(request: Request, repository: ReadableRepository, card: str) -> Response:
        return _show(service, request, history.card_page(service.database, repository.name, card))

    @_get(routes, "/r/{owner}/{name}/cases/{file}")
    def case(repository: ReadableRepository, file: str) -> Response:
        with service.database.reading() as connection:
            if (content := stored.case(connection, repository.name, file)) is None:
                raise PageNotFound("This repository has no such saved case.")
        return attachment(content, file, "application/octet-stream")

    @_get(routes, "/r/{owner}/{name}/runs/{run_id:path}/run.json")
    def run_file(run: RequestedRun) -> Response:
        return attachment(run.model_dump_json().encode(), f"{run.id}.json", "application/json")

    @_get(routes, "/r/{owner}/{name}/runs/{run_id:path}/failures/{index}")
    def failure(request: Request, repository: ReadableRepository, run: RequestedRun, index: str) -> Response:
        result = runs.failure_at(run, index)
        name = runs.case_name(result)
        with service.database.reading() as connection:
            is_stored = stored.has_case(connection, repository.name, name)
        path = address(service.settings, "r", *repository.name.split("/"), "cases", name)
        url = urljoin(service.settings.public_url or str(request.base_url), path) if is_stored else ""
        page = runs.failure_page(repository.name, run, result, url, private=repository.private)
        return _show(service, request, page)

    @_get(routes, "/r/{owner}/{name}/runs/{run_id:path}")
    def run(request: Request, repository: ReadableRepository, run: RequestedRun) -> Response:
        with service.database.reading() as connection:
            page = runs.run_page(repository.name, commits.as_accepted(connection, run))
        return _show(service, request, page)


def _add_fallback(routes: APIRouter, service: Service) -> None:
    @_get(routes, "/{path:path}")
    def elsewhere(path: str) -> Response:
        if path.startswith("api/"):
            raise HTTPException(404)
        if path.endswith("/"):
            return RedirectResponse(address(service.settings, *filter(None, path.split("/"))))
        raise PageNotFound("There is no page at this address.")
