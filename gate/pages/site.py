"""`gate site`: the pages as static files, found by following their links from the front page.

A long record has more pages than a site should hold, so each kind has a limit. A link to a page that is
left out becomes plain text, or for a commit a link to GitHub.
"""

import hashlib
import heapq
import json
import posixpath
import re
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import count
from pathlib import Path

from gate.engine.errors import UsageError
from gate.engine.files import write_whole
from gate.pages.contents import content_at, tabs
from gate.pages.dashboard import Dashboard
from gate.pages.page import GITHUB, TOP, Download, Frame, Page, PageNotFound, PageTarget, render
from gate.reports.document import Link, Section

MANIFEST = ".gate-site.json"  # lists what was written, so that only that is ever removed
# The most pages of each kind, in the order that they are written. What an earlier kind links to comes first.
LIMITS = {
    "cards": 500,
    "pulls": 200,
    "jobs": 300,
    "benchmarks": 1000,
    "commits": 150,
    "failures": 600,
    "runs": 400,
}
NEWEST_COMMITS = 60  # of main, which get a page whatever links to them
MAX_DOWNLOAD_BYTES = 150 << 20  # of all run files and saved cases
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9 -]{0,80}")
_CASE_NAME = re.compile(r"\w[\w.+-]{0,200}\.npz", re.ASCII)  # a fork chose it, and a host would run an .html


def write_site(dashboard: Dashboard, folder: Path) -> tuple[int, set[str]]:
    """Returns how many files it wrote, and the kinds of page that reached their limit."""
    site = _Site(dashboard, folder)
    before = _earlier_files(folder)
    try:
        site.write_all()
    finally:
        _keep_manifest(folder, {*before, *site.written})
    for name in before - site.written:
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            (folder / name).parent.rmdir()
    _keep_manifest(folder, site.written)
    return len(site.written), set(map(_kind, site.left_out))


def _earlier_files(folder: Path) -> set[str]:
    """Refuses a folder that holds anything else, apart from hidden files and a host's CNAME."""
    try:
        names = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        others = [path.name for path in folder.glob("[!.]*") if path.name != "CNAME"]
        if others:
            raise UsageError(
                f"{folder} holds {others[0]}, which `gate site` did not write; name an empty folder"
            ) from None
        return set()
    except ValueError:
        names = None
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise UsageError(f"{folder / MANIFEST} is damaged; delete {folder}, or name another folder")
    visible = (name for name in names if not name.startswith("."))
    return {name for name in visible if (folder / name).resolve().is_relative_to(folder.resolve())}


def _keep_manifest(folder: Path, names: set[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / MANIFEST, json.dumps(sorted(names), indent=0) + "\n")


def _kind(target: PageTarget) -> str:
    if len(target) > 2 and target[0] == "runs":
        return "failures" if target[2] == "failures" else "downloads"
    return target[0] if len(target) > 1 and target[0] in LIMITS else ""


class _Site:
    def __init__(self, dashboard: Dashboard, folder: Path) -> None:
        self._dashboard, self._folder = dashboard, folder
        self._files: dict[PageTarget, str] = {}
        self._taken: set[str] = set()  # in lower case, for file systems that ignore it
        self._counts: Counter[str] = Counter()
        self._waiting: list[tuple[int, int, PageTarget]] = []
        self._order, self._bytes_left, self._now = count(), MAX_DOWNLOAD_BYTES, datetime.now(UTC)
        self.written: set[str] = set()
        self.left_out: set[PageTarget] = set()

    def write_all(self) -> None:
        self._file_of(())
        on_main = {r.rank: r.commit for _, r in self._dashboard.history.codes if r.commit and not r.line}
        for rank in heapq.nlargest(NEWEST_COMMITS, on_main):
            self._file_of(("commits", on_main[rank]))
        while self._waiting:
            target = heapq.heappop(self._waiting)[-1]
            try:
                content = content_at(self._dashboard, target, {})
            except PageNotFound as missing:
                content = Page("Not found", [Section("", [str(missing)])])
            self._write(self._files[target], content)

    def _write(self, name: str, content: Page | Download) -> None:
        dashboard, path = self._dashboard, self._folder / name
        frame = Frame(
            address=partial(self._address, "../" * name.count("/")),
            repository=dashboard.repository,
            github_url=dashboard.github_url,
            tabs=tabs(dashboard),
            written_at=self._now,
        )
        data = content.content if isinstance(content, Download) else render(content, frame)
        self.written.add(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def _address(self, up: str, target: PageTarget) -> str | None:
        if target[:1] == (TOP,):  # the server's own pages, or any repository's
            if target[1:2] != ("r",):
                return None
            target = target[2 + len(self._dashboard.repository.split("/")) :]
        if name := self._file_of(target):
            return up + name
        if target[0] == "commits" and re.fullmatch("[0-9a-f]{7,64}", target[1]):
            on_github = Link.to("", GITHUB, "commit", target[1])
            return Frame(address=lambda _: None, github_url=self._dashboard.github_url).href(on_github)
        return None

    def _file_of(self, target: PageTarget) -> str | None:
        """The name of its file, which is then sure to be written. None if it is left out."""
        if target in self._files or target in self.left_out:
            return self._files.get(target)
        kind = _kind(target)
        if kind == "downloads":
            return self._download(target)
        if self._counts[kind] >= LIMITS.get(kind, self._counts[kind] + 1):
            self.left_out.add(target)
            return None
        self._counts[kind] += 1
        # The list of runs comes last, so that the runs behind a status or a verdict get their pages first.
        rank = len(LIMITS) if target == ("runs",) else [*LIMITS].index(kind) if kind else -1
        heapq.heappush(self._waiting, (rank, next(self._order), target))
        return self._named(target)

    def _download(self, target: PageTarget) -> str | None:
        if self._bytes_left > 0 and (target[2] == "run.json" or _CASE_NAME.fullmatch(target[-1])):
            content = content_at(self._dashboard, target, {})
            if isinstance(content, Download) and len(content.content) <= self._bytes_left:
                self._bytes_left -= len(content.content)
                self._write(name := self._named(target), content)
                return name
        self.left_out.add(target)
        return None

    def _named(self, target: PageTarget) -> str:
        name = _file_name(target)
        if name.lower() in self._taken:
            stem, suffix = posixpath.splitext(name)
            name = f"{stem}_{_digest(repr(target))}{suffix}"
        self._taken.add(name.lower())
        self._files[target] = name
        return name


def _file_name(target: PageTarget) -> str:
    match target:
        case ("matrix.json",) | ("badges", _):
            return "/".join(target)
        case ("badges", "cards", card):
            return f"badges/cards/{_safe(card)}.svg"
        case ("runs", run, "run.json"):
            return f"runs/{_safe(run)}/run.json"
        case ("runs", run, "cases", name):
            return f"runs/{_safe(run)}/cases/{name}"
    return "/".join(map(_safe, target or ("index",))) + ".html"


def _safe(name: str) -> str:
    """A name that any file system and URL takes, and that stays the same from one site to the next."""
    if _PLAIN_NAME.fullmatch(name):
        return name.replace(" ", "_")
    return f"{'-'.join(re.findall('[A-Za-z0-9]+', name))[:80] or 'name'}__{_digest(name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:10]
