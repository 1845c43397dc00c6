"""What a command's processes show that its text does not: which Pythons ran, and whether an emulator did."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from gate.runners.backends.emulation import guest_of
from gate.runners.system import isolation
from gate.runners.system.installs import sites_of


def pids_in(session: int) -> list[int]:
    found = []
    for pid in filter(None, psutil.pids()):
        with suppress(OSError):
            if os.getsid(pid) == session:
                found.append(pid)
    return found


@dataclass
class SeenPrograms:
    """It is filled by polling, so a process that ends between two looks is missed."""

    sites: set[Path] = field(default_factory=set)  # the site-packages of each Python
    escaped_sites: set[Path] = field(default_factory=set)  # of those that lost a checkout's redirection
    emulators: set[str] = field(default_factory=set)  # the path of each qemu
    _known: set[tuple[object, ...]] = field(default_factory=set)
    _is_ours: dict[int, bool] = field(default_factory=dict)  # by pid

    @property
    def qemu(self) -> str:
        """Empty if none ran."""
        return min(self.emulators, default="")

    def note_command(self, command: str, variables: Mapping[str, str]) -> None:
        """A small program under qemu ends too soon to be seen, so the command's own words count too."""
        for word in filter(guest_of, re.findall(r"[^\s'\";&|=()]+", command)):
            if qemu := shutil.which(word, path=variables.get("PATH")):
                self.emulators.add(qemu)

    def look(self, session: int, variables: Mapping[str, str]) -> None:
        """Raises InfrastructureError for a Python in a checkout that can import the working tree."""
        for pid in self._pids_under(session):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if guest_of(program := process.exe()):
                    self.emulators.add(program)
                elif Path(program).name.startswith("python"):
                    self._note_python(process, variables)

    def _pids_under(self, session: int) -> list[int]:
        """The session and its offspring. Only new processes are read, since a benchmark may be running."""
        before, self._is_ours = self._is_ours, {}
        for pid in filter(None, psutil.pids()):
            if pid in before:
                self._is_ours[pid] = before[pid]
                continue
            with suppress(psutil.Error, OSError):
                parent = psutil.Process(pid).ppid()
                is_offspring = self._is_ours.get(parent) or before.get(parent, False)
                self._is_ours[pid] = is_offspring or os.getsid(pid) == session
        return [pid for pid, is_ours in self._is_ours.items() if is_ours]

    def _note_python(self, process: psutil.Process, variables: Mapping[str, str]) -> None:
        arguments = process.cmdline()
        if not arguments or (key := (process.pid, *arguments)) in self._known:
            return
        if not (own := process.environ()):  # it is still starting, or is ending
            return
        self._known.add(key)
        python = arguments[0] if "/" in arguments[0] else shutil.which(arguments[0], path=own.get("PATH"))
        sites = sites_of(Path(process.cwd(), python or process.exe()), own)
        self.sites |= sites
        if "GATE_CHECKOUT" in variables and isolation.has_escaped(arguments, own):
            isolation.refuse_editable_install(sites, variables)
            self.escaped_sites |= sites
