"""Logging in puts a reader's token in a cookie, so revoking the token ends the login.

Which page each address gives, and to whom.
"""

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


def add_routes(routes: APIRouter, service: Service) -> None:
    home = address(service.settings)

    def form(request: Request, after: str, refusal: str = "", status: int = 200) -> Response:
        page = Page("Log in", [Section("", [_HELP])], verdicts=[("red", refusal)] if refusal else [])
        return html(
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
        if not await run_in_threadpool(auth.reader_of, service, secret):
            return form(request, after, "That token is unknown, revoked, or a runner's.", 403)
        response = RedirectResponse(_own_page(home, after), 303)
        secure = "https" in (request.url.scheme, urlsplit(service.settings.public_url).scheme)
        # Lax, so that a link in a check on GitHub arrives logged in.
        response.set_cookie(
            auth.COOKIE, secret, LOGIN_S, path=home, secure=secure, httponly=True, samesite="lax"
        )
        return response

    @routes.post("/logout")
    def log_out(request: Request) -> Response:
        response = RedirectResponse(home, 303)
        if not _is_from_elsewhere(request):
            response.delete_cookie(auth.COOKIE, path=home)
        return response


def _own_page(home: str, path: str) -> str:
    """Where a login may lead: never to another site."""
    return path if re.fullmatch(re.escape(home) + r"(?:r/|queue)[!-~]*", path) else home


def _is_from_elsewhere(request: Request) -> bool:
    return request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")


def router(service: Service) -> APIRouter:
    """Include it last: it answers every other address with a page that says so."""
    pages = APIRouter(route_class=_explaining(service), include_in_schema=False)
    add_routes(pages, service)
    _add_site(pages, service)
    _add_repository(pages, service)
    _add_fallback(pages, service)
    routes = queue.router(service)
    routes.include_router(pages)
    return routes


def _show(service: Service, request: Request, page: Page, status: int = 200) -> Response:
    token = auth.reader(service, request)
    return html(service.settings, request, page, reader=token.name if token else "", status=status)


def _explaining(service: Service) -> type[APIRoute]:
    """Routes whose failures are pages too."""

    def not_found(request: Request, why: str) -> Response:
        back: list[str] = [Link.to("See all repositories", "")]
        return _show(service, request, Page("Not found", [Section("", [why, *back])]), 404)

    class Explaining(APIRoute):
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
                    page = Page(
                        "Unavailable", verdicts=[("yellow", "The database does not answer. Try again soon.")]
                    )
                    return html(service.settings, request, page, status=503)

            return explained

    return Explaining


def _get(routes: APIRouter, path: str) -> Callable[[Callable[..., Response]], object]:
    return routes.api_route(path, methods=["GET", "HEAD"])


def _add_site(routes: APIRouter, service: Service) -> None:
    @_get(routes, "/")
    def home(request: Request) -> Response:
        shown, token = auth.visible(service, request), auth.reader(service, request)
        with service.database.reading() as connection:
            page = commits.home_page(connection, shown, logged_in=token is not None)
        return _show(service, request, page)

    @_get(routes, "/queue")
    def waiting(request: Request) -> Response:
        names = [one.name for one in auth.visible(service, request)]
        with service.database.reading() as connection:
            page = queue.queue_page(connection, service.settings, names)
        return _show(service, request, page)


def _add_repository(routes: APIRouter, service: Service) -> None:
    def readable(request: Request, owner: str, name: str) -> RepositoryRow:
        if found := auth.readable(service, request, f"{owner}/{name}"):
            return found
        raise PageNotFound("There is no such repository, or it is private and needs a login that covers it.")

    def own_run(repository: Annotated[RepositoryRow, Depends(readable)], run_id: str) -> Run:
        with service.database.reading() as connection:
            if found := lookups.run(connection, repository.name, run_id):
                return found
        raise PageNotFound("This repository has no such run.")

    @_get(routes, "/r/{owner}/{name}")
    def matrix(request: Request, repository: Annotated[RepositoryRow, Depends(readable)]) -> Response:
        return _show(service, request, commits.repository_page(service, repository.name))

    @_get(routes, "/r/{owner}/{name}/commits/{sha:path}")
    def commit(
        request: Request, repository: Annotated[RepositoryRow, Depends(readable)], sha: str
    ) -> Response:
        return _show(service, request, commits.commit_page(service, repository.name, sha))

    @_get(routes, "/r/{owner}/{name}/cards/{card:path}")
    def card(
        request: Request, repository: Annotated[RepositoryRow, Depends(readable)], card: str
    ) -> Response:
        return _show(service, request, history.card_page(service.database, repository.name, card))

    @_get(routes, "/r/{owner}/{name}/cases/{file}")
    def case(repository: Annotated[RepositoryRow, Depends(readable)], file: str) -> Response:
        with service.database.reading() as connection:
            if (content := stored.case(connection, repository.name, file)) is None:
                raise PageNotFound("This repository has no such saved case.")
        return attachment(content, file, "application/octet-stream")

    @_get(routes, "/r/{owner}/{name}/runs/{run_id:path}/run.json")
    def run_file(run: Annotated[Run, Depends(own_run)]) -> Response:
        return attachment(run.model_dump_json().encode(), f"{run.id}.json", "application/json")

    @_get(routes, "/r/{owner}/{name}/runs/{run_id:path}/failures/{index}")
    def failure(
        request: Request,
        repository: Annotated[RepositoryRow, Depends(readable)],
        run: Annotated[Run, Depends(own_run)],
        index: str,
    ) -> Response:
        result = runs.failure_at(run, index)
        with service.database.reading() as connection:
            kept = stored.has_case(connection, repository.name, name := runs.case_name(result))
        path = address(service.settings, "r", *repository.name.split("/"), "cases", name)
        url = urljoin(service.settings.public_url or str(request.base_url), path) if kept else ""
        page = runs.failure_page(repository.name, run, result, url, private=repository.private)
        return _show(service, request, page)

    @_get(routes, "/r/{owner}/{name}/runs/{run_id:path}")
    def run(
        request: Request,
        repository: Annotated[RepositoryRow, Depends(readable)],
        run: Annotated[Run, Depends(own_run)],
    ) -> Response:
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
