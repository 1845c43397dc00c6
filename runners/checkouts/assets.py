"""Files of this machine, such as models, that every checkout gets a link to."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gate.engine.errors import InfrastructureError, UsageError
from gate.runners.project import CONFIG_FILE, Project


@dataclass(frozen=True)
class Assets:
    stamps: dict[Path, tuple[int, int] | None]

    def check_unchanged(self) -> None:
        """A build that writes through a link gives both sides its file."""
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                advice = "list under assets only files that nothing writes"
                raise InfrastructureError(
                    f"the asset {path.name} was changed, and both sides share it; {advice}"
                )


def link_assets(origin: Project, root: Path) -> Assets:
    """File by file, so that whatever a build adds to such a folder stays in its own checkout."""
    stamps = {}
    for pattern in origin.config.assets:
        if not (found := sorted(origin.root.glob(pattern))):
            raise UsageError(f"{CONFIG_FILE}: the asset {pattern} is not in the working tree")
        for file in (file for asset in found for file in _files(asset)):
            if not ((link := root / file.relative_to(origin.root)).exists() or link.is_symlink()):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
                stamps[file] = _stamp(file)
    return Assets(stamps)


def _files(asset: Path) -> Iterator[Path]:
    if not asset.is_dir():
        return iter([asset])
    return (path for path in asset.rglob("*") if path.is_symlink() or not path.is_dir())


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
