"""Running one of a project's shell commands, in bounded time and memory, leaving no process behind."""

import io
import os
import re
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from gate.engine.errors import Interrupted
from gate.runners.external.processes import SeenPrograms, pids_in
from gate.runners.external.shell_script import Script, find_bash
from gate.runners.system import environment
from gate.runners.system.environment import MAX_MESSAGE_CHARS, WorkerContext
from gate.runners.system.isolation import (
    code_named_in,
    keeping_the_redirection,
    refuse_installed_copy,
    refuse_outside,
    refuse_shared_cargo_folder,
)

MAX_OUTPUT_BYTES = 64 << 20
MAX_LINES = 1_000_000
OUTPUT_LIMIT = f"{MAX_OUTPUT_BYTES >> 20} MiB or {MAX_LINES:,} lines"
POLL_S = 0.05
LAST_LINES = 25
CANNOT_START = (126, 127)  # the shell's statuses for a program that is missing, or is not executable
_CARGO_LACKS_IT = re.compile(r"^error: no such (?:sub)?command: ", re.M)
_DISK_IS_FULL = re.compile(r"No space left on device|Disk quota exceeded")
# Standard input is a pipe that gate holds open. If gate is killed, it closes, and the group ends too.
_LAUNCHER = 'exec 3<&0 </dev/null; ( (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & ); exec "$@" 3<&-'
_NO_BASH = (
    "bash is not installed, and without it a pipe or a later line could hide a failure. "
    "Install bash, or move the command into a script."
)


@dataclass(frozen=True, kw_only=True)
class Finished:
    """How a command ended, and what it printed."""

    status: int | None  # the worst of its steps'; None if gate ended it; negative for a signal
    stdout: str
    stderr: str
    duration_s: float
    timeout_s: float
    timed_out: bool = False
    flooded: bool = False  # it printed more than OUTPUT_LIMIT
    compound: bool = False  # it has a pipe, or several lines
    failed_steps: int = 0
    left_out: str = ""  # a step that never ran, because an earlier one failed
    programs: SeenPrograms = field(default_factory=SeenPrograms)

    @property
    def signal(self) -> str:
        """The signal that killed the command, if one did. A shell reports it as 128 plus its number."""
        status = self.status or 0
        number = -status if status < 0 else status - 128
        return signal.Signals(number).name if number in set(signal.Signals) else ""

    @property
    def machine_at_fault(self) -> bool:
        """Whether a tool is missing or the command was ended from outside, which says nothing of the code."""
        return (
            self.status is None
            or self.status in CANNOT_START
            or self.signal in ("SIGKILL", "SIGTERM", "SIGPIPE")
            or (self.status == 101 and any(_CARGO_LACKS_IT.search(text[-1000:]) for text in self.streams))
            or (self.status != 0 and any(_DISK_IS_FULL.search(text[-1000:]) for text in self.streams))
        )

    @property
    def streams(self) -> list[str]:
        return [text.rstrip() for text in (self.stdout, self.stderr) if text.strip()]

    @property
    def ending(self) -> str:
        """How it ended, in words that follow "the command"."""
        if self.timed_out:
            return f"was still running after {self.timeout_s:g} s"
        if self.flooded:
            return f"printed more than {OUTPUT_LIMIT}, and was stopped"
        if self.status is None:
            return "was interrupted"
        return f"died of {self.signal}" if self.signal else f"exited with status {self.status}"

    @property
    def advice(self) -> str:
        """A sentence to follow the ending, where the status may not be the last program's."""
        if self.signal == "SIGPIPE":
            return " A pipe closed before its program had finished; if that is meant, add `|| true`."
        if self.compound and self.status and not self.signal:
            return " Every line and every part of a pipe counts; add `|| true` to one that may fail."
        return ""

    def last_lines(self, context: WorkerContext) -> str:
        """The end of the output, short enough for a result's reason with a headline above it."""
        streams = self.streams
        room = (MAX_MESSAGE_CHARS - 500) // max(len(streams), 1)
        ends = [environment.scrub(text[-4 * room :], context.root)[-room:] for text in streams]
        return "\n".join(line for end in ends for line in end.split("\n")[-LAST_LINES:])


class Stopped(Interrupted):
    """The run was told to stop. What the command had printed by then comes along."""

    def __init__(self, finished: Finished) -> None:
        super().__init__()
        self.finished = finished


def run_shell(
    command: str,
    context: WorkerContext,
    *,
    timeout_s: float,
    env: Mapping[str, str] = {},
    merge_output: bool = False,
    keep_going: bool = False,
    watch: Callable[[int], None] | None = None,
) -> Finished:
    """Run `command` in the project's root. Raises Interrupted once `context.stop` is set.

    `env` adds to the allow-listed variables. `merge_output` sends standard error to `stdout`, in order.
    The first line that fails ends the command, unless `keep_going` is set.
    `watch` is called with the command's session id about every POLL_S.
    """
    if context.stop.is_set():
        raise Interrupted
    refuse_outside(code_named_in(command), context.variables)
    refuse_shared_cargo_folder(command, context.variables)
    script = Script(keeping_the_redirection(command, context.variables))
    variables = context.env | dict(env)
    bash = find_bash(variables.get("PATH"))
    if bash is None and script.needs_bash:
        return Finished(status=127, stdout=_NO_BASH, stderr="", duration_s=0.0, timeout_s=timeout_s)
    began = time.monotonic()
    notes, trace_fd = os.pipe()
    try:
        arguments = script.arguments(bash, trace_fd=trace_fd, keep_going=keep_going)
        process = subprocess.Popen(
            ["/bin/sh", "-c", _LAUNCHER, "sh", *arguments],
            cwd=context.root,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if merge_output else subprocess.PIPE,
            pass_fds=[trace_fd],
            start_new_session=True,
        )
    except OSError:
        os.close(notes)
        raise
    finally:
        os.close(trace_fd)
    output, programs, next_look = _CapturedOutput(process, notes), SeenPrograms(), 0.0
    try:
        programs.note_command(command, variables)
        while (status := process.poll()) is None:
            if output.flooded or context.stop.is_set() or time.monotonic() > began + timeout_s:
                break
            output.read(POLL_S)
            if watch and time.monotonic() >= next_look:
                watch(process.pid)
                programs.look(process.pid, context.variables)  # not in a build, where pip sets its own path
                next_look = time.monotonic() + POLL_S / 2
    finally:
        _kill_session(process)
        output.close()
    if programs.escaped_sites:  # only now, since the command itself may have installed this side
        refuse_installed_copy(programs.escaped_sites, context.variables)
    stopped = status is None and context.stop.is_set()
    trace = script.trace(output.notes.decode(errors="replace"))
    finished = Finished(
        status=None if output.flooded or status is None else _worst(status, trace.statuses),
        stdout=_text(output.stdout),
        stderr=_text(output.stderr),
        duration_s=round(time.monotonic() - began, 3),
        timeout_s=timeout_s,
        timed_out=status is None and not (stopped or output.flooded),
        flooded=output.flooded,
        compound=script.needs_bash,
        failed_steps=len(trace.statuses) + (trace.saved if status else 0),
        left_out=trace.left_out,
        programs=programs,
    )
    if stopped:
        raise Stopped(finished)
    return finished


def _text(output: bytearray) -> str:
    return io.TextIOWrapper(io.BytesIO(output), "utf-8-sig", "replace").read()  # with universal newlines


def _worst(status: int, step_statuses: list[list[int]]) -> int:
    """A signal ranks first, then a program that could not start. SIGPIPE ranks last: it is a side effect."""

    def severity(code: int) -> int:
        if code == 128 + signal.SIGPIPE:
            return 1
        if code < 0 or code - 128 in set(signal.Signals):
            return 4
        if code in CANNOT_START:
            return 3
        return 2 if code else 0

    return max([status, *(code for step in step_statuses for code in step)], key=severity)


class _CapturedOutput:
    def __init__(self, process: subprocess.Popen[bytes], notes_fd: int) -> None:
        self.stdout, self.stderr, self.notes = bytearray(), bytearray(), bytearray()
        self._notes_fd = notes_fd  # not in the selector: the watchdog holds it open after the command ends
        os.set_blocking(notes_fd, False)
        self._lines = 0
        self._pipes = [pipe for pipe in (process.stdout, process.stderr) if pipe]
        self._selector = selectors.DefaultSelector()
        for pipe, buffer in zip(self._pipes, (self.stdout, self.stderr), strict=False):
            self._selector.register(pipe, selectors.EVENT_READ, buffer)

    @property
    def flooded(self) -> bool:
        size = len(self.stdout) + len(self.stderr) + len(self.notes)
        return size > MAX_OUTPUT_BYTES or self._lines > MAX_LINES

    def read(self, timeout_s: float) -> bool:
        """Read what has arrived. Returns whether any pipe was ready."""
        with suppress(BlockingIOError):
            self.notes.extend(os.read(self._notes_fd, 1 << 20))
        if not self._selector.get_map():
            time.sleep(timeout_s / 10)  # the pipes close just before the command ends
            return False
        ready = self._selector.select(timeout_s)
        for key, _ in ready:
            if chunk := os.read(key.fd, 1 << 20):
                key.data.extend(chunk)
                self._lines += max(chunk.count(b"\n"), chunk.count(b"\r"))
            else:
                self._selector.unregister(key.fileobj)
        return bool(ready)

    def close(self) -> None:
        deadline = time.monotonic() + 2  # a daemon that left the session may write for ever
        while not self.flooded and time.monotonic() < deadline and self.read(0):
            pass
        self._selector.close()
        os.close(self._notes_fd)
        for pipe in self._pipes:
            pipe.close()


def _kill_session(process: subprocess.Popen[bytes]) -> None:
    """Test runners such as nextest give each test a process group, so end the session and its offspring."""
    pids = set(pids_in(process.pid))
    if process.returncode is None:
        with suppress(psutil.Error):
            pids |= {child.pid for child in psutil.Process(process.pid).children(recursive=True)}
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # a hung driver can keep a process from dying
        process.wait(10)
    assert process.stdin is not None
    process.stdin.close()
