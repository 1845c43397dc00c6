"""Lines of a terminal session that are not the program's results: its command line, and signs of a crash."""

import re

from gate.runners.commands.formats.logs import lines_of

_SIGNAL = (
    r"Segmentation fault|Aborted|Abort trap|Bus error|Illegal instruction|Floating point exception|Killed"
    r"|Terminated|Trace/breakpoint trap"
)
# Whole lines only, since people write "it used to end in a segmentation fault" around their results.
_SHELL_REPORT = re.compile(
    rf"(?:{_SIGNAL})(?:: \d+)?$|.*\(core dumped\)|(?:{_SIGNAL}) {{2,}}\S"
    rf"|\S+: (?:line \d+: )? *\d+ (?:{_SIGNAL})"
)
_CRASH = re.compile(
    rf"{_SHELL_REPORT.pattern}|(?:zsh:|\[\d+\] +\+? *\d+) (?i:{_SIGNAL}|abort|IOT instruction)"
    r"|fish: .* terminated by signal|\^C|(?:##\[error\]|Error: )Process completed with exit code 1[34]\d"
    # A CI system or Slurm has ended the job.
    r"|(?:##\[error\]|Error: )The (?:operation was cancell?ed|runner has received a shutdown)"
    r"|(?:##\[error\]|Error: )The (?:job|action) .*(?:exceeded|timed out)"
    r"|ERROR: Job failed: (?:canceled|execution took longer)|Aborted by \S|Build timed out"
    r"|(?:\[\S+\] )?(?:(?:slurmstepd\S*|srun): )?error: (?:\*\*\* (?:JOB|STEP) .* CANCELLED|Detected \d+ oom)"
    r"|\S+:\d+: (?:GGML_ASSERT\(|fatal error$|(?:CUDA|ROCm) error)|GGML_ASSERT: |(?:CUDA|ROCm) error: "
    r"|terminate called |libc\+\+abi: terminating|Fatal Python error: |==\d+==ERROR: \w+Sanitizer"
    r"|(?:main|llama_bench): error: |test_(?:prompt|gen): failed to decode"
)
_SETTING = re.compile(r"""(?<!\S)([A-Z_][A-Z0-9_]{0,99})=("[^"]*"|'[^']*'|\S*)""")


def is_a_shells_report(line: str) -> bool:
    """Of a program that died of a signal."""
    return _SHELL_REPORT.match(line) is not None


def is_crash(line: str) -> bool:
    return _CRASH.match(line) is not None


def crash_in(text: str) -> str:
    """The first line which shows that a program died."""
    return next(filter(is_crash, lines_of(text)), "")


def variables_for(program: str, line: str) -> dict[str, str] | None:
    """Those set in front of `program`, or None if the line does not start it."""
    if not (start := re.search(rf"{re.escape(program)}(?:\.exe)?(?: +-|$)", line)):
        return None
    return {name: value.strip("\"'") for name, value in _SETTING.findall(line[: start.start()])}
