"""Pages as HTTP responses. They run no script and load nothing, and their headers hold the browser to it."""

import base64
import hashlib
import re
from functools import cache, partial
from urllib.parse import quote, urlsplit

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse

from gate.reports import documents
from gate.service.pages import paging
from gate.service.pages.page import Page
from gate.service.settings import ServerSettings

_IN_A_REPOSITORY = ("cards", "cases", "commits", "runs")


def address(settings: ServerSettings, *target: str) -> str:
    """A path for the browser. A proxy may serve us below a path of its own, which the public URL gives."""
    parts = (quote(documents.one_line(part), safe="") for part in target)
    return f"{urlsplit(settings.public_url).path}/{'/'.join(parts)}"


def html(
    settings: ServerSettings,
    request: Request,
    page: Page,
    *,
    reader: str = "",
    status: int = 200,
    template: str = "page",
    **extra: str,
) -> Response:
    """`reader` is the name of the token that is logged in."""
    text = (
        _templates()
        .get_template(f"{template}.html.j2")
        .render(
            page=page,
            sections=paging.windows(page.sections, request.query_params),
            reader=reader,
            style=_style(),
            address=partial(address, settings),
            href=partial(_href, settings, page.repository),
            **extra,
        )
    )
    return HTMLResponse(text.encode(errors="replace"), status, headers())


def attachment(content: bytes, name: str, media_type: str) -> Response:
    """Its content may come from a pull request, so a browser saves it and never shows it."""
    plain = re.sub(r"[^\w.+-]", "_", name, flags=re.ASCII)
    saving = {"Content-Disposition": f'attachment; filename="{plain}"'}
    return Response(content, headers=headers() | saving, media_type=media_type)


def headers() -> dict[str, str]:
    style = base64.b64encode(hashlib.sha256(_style().encode()).digest()).decode()
    policy = [
        "default-src 'none'",
        f"style-src 'sha256-{style}'",
        "img-src data:",  # the icon
        "form-action 'self'",
        "base-uri 'none'",
        "frame-ancestors 'none'",
    ]
    return {
        "Content-Security-Policy": "; ".join(policy),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
    }


def _href(settings: ServerSettings, repository: str, cell: str) -> str | None:
    if not isinstance(cell, documents.Link):
        return None
    above = ["r", *repository.split("/")] if cell.target[0] in _IN_A_REPOSITORY else []
    return address(settings, *above, *cell.target)


def _listing(text: str) -> str:
    """Lines and their indentation stay; other control characters do not."""
    lines = paging.clipped(text, paging.MAX_LISTING_CHARS).expandtabs().splitlines()
    return "\n".join(" " * (len(line) - len(line.lstrip(" "))) + documents.one_line(line) for line in lines)


@cache
def _style() -> str:
    return _templates().get_template("pages.css.j2").render()


@cache
def _templates() -> jinja2.Environment:
    loaders = [jinja2.PackageLoader(package) for package in ("gate.service.pages", "gate.reports")]
    templates = documents.environment("html").overlay(loader=jinja2.ChoiceLoader(loaders))
    templates.filters = templates.filters | {"clipped": paging.clipped, "listing": _listing}
    return templates
