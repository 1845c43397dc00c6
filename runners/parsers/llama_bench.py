"""The output of llama-bench. A run gives the same names and axes in Markdown, CSV, JSON, JSONL and SQL."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gate.engine.hardware.devices import api_of
from gate.runners.parsers import logs
from gate.runners.parsers.ggml_log import GgmlDevices, sql_row
from gate.runners.parsers.metrics import (
    BenchmarkReport,
    Metric,
    Unreadable,
    by_run,
    json_objects,
    make_metric,
    merged,
    number,
    without_point_zero,
)

SIGNATURE = re.compile(
    r'(?i:avg.ts\W+stddev|stddev.ts\W+avg)|avg_ts|"model_n_params"'
    r"|(?i:test[ *]*\|[ *]*t/s)|\| *(?:pp|tg) ?\d+[^|\n]{0,40}\|[^|\n]{1,40}±"
)
CARD_SEPARATOR = " + "  # between the names of the cards that shared a run

_TEST_CELL = re.compile(r"(?:pp|tg) ?\d", re.I)
_BUILD = re.compile(r"build: ([0-9a-f]{7,40}) \(\d+\)")
_QUOTATION = re.compile(r"^(?:> ?)+\s*")
_LIST_START = re.compile(r"^[ \t]*\[[ \t\r]*$", re.M)
_LIST_END = re.compile(r"\}\s*\]|^\]", re.M)
_JSON_ROW = re.compile(r'"avg_ts" *:')
_CSV_HEADER = re.compile(r'(?<![^,;\t]) ?"?avg[_ ]ts ?"?([,;\t])', re.I)
_SHORT_NAMES = {
    "model_type": "model",
    "model_filename": "file",
    "model_size": "size",
    "model_n_params": "params",
    "backends": "backend",
    "n_depth": "depth",
    "n_threads": "threads",
    "n_gpu_layers": "ngl",
    "split_mode": "sm",
    "no_kv_offload": "nkvo",
    "flash_attn": "fa",
    "devices": "dev",
    "tensor_split": "ts",
    "tensor_buft_overrides": "ot",
    "use_mmap": "mmap",
    "use_direct_io": "dio",
    "embeddings": "embd",
    "no_op_offload": "nopo",
    "no_host": "noh",
    "fit_target": "fitt",
    "fit_min_ctx": "fitc",
    "mul_mat_q": "mmq",
}
# Markdown leaves out a column that is at its default. A few defaults have changed between versions.
_DEFAULTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("depth", "cpu_strict", "n_cpu_moe", "main_gpu", "nkvo", "dio", "embd"), ("0",)),
    **dict.fromkeys(("nopo", "noh", "fitt", "ts"), ("0",)),
    **dict.fromkeys(("mmap", "mmq", "repack"), ("1",)),
    **dict.fromkeys(("load_mode", "lazy_mode"), ("auto",)),
    **dict.fromkeys(("type_k", "type_v"), ("f16",)),
    "n_batch": ("2048",),
    "n_ubatch": ("512",),
    "cpu_mask": ("0x0",),
    "poll": ("50",),
    "ngl": ("99", "999", "-1"),
    "sm": ("layer",),
    "fa": ("0", "-1", "auto"),
    "dev": ("auto",),
    "ot": ("none",),
    "fitc": ("0", "4096"),
}
_OLD_BACKEND_FLAGS = ("cuda", "vulkan", "kompute", "metal", "sycl", "opencl", "rpc", "blas")
_NOT_SETTINGS = {
    *("build_commit", "build_number", "cpu_info", "gpu_info", "backend", "gpu_blas", *_OLD_BACKEND_FLAGS),
    *("test", "n_prompt", "n_gen", "test_time", "t/s", "avg_ts", "stddev_ts", "samples_ts"),
    *("avg_ns", "stddev_ns", "samples_ns", ""),
}
_ON_THE_CPU = {"cpu", "blas", "zendnn"}
_LISTED = re.compile(r"(?:[^,(]|\([^()]*\)?)+")  # llvmpipe's name has a comma in brackets
_LABEL = re.compile(r"[A-Za-z]+\d+")
_TEST = re.compile(r"(?:pp(\d+))?\+?(?:tg(\d+))?(?:@d(\d+))?")


@dataclass(eq=False)
class LlamaInvocation:
    """What the text shows of one start of the program."""

    env: dict[str, str] = field(default_factory=dict)
    crash: str = ""


@dataclass(frozen=True)
class LlamaRow:
    """One row in any of the five forms, as text under its columns' names."""

    cells: dict[str, str]
    announced: GgmlDevices  # the devices that were listed last before it
    invocation: LlamaInvocation
    samples: list[object] = field(default_factory=list)


def _rows(text: str) -> list[LlamaRow]:
    """With -oe a run is printed in two formats, and the fuller one is read."""
    reader = _LlamaReader()
    for position, line in enumerate(logs.lines_of(text), 1):
        reader.take(_QUOTATION.sub("", line), position)
    rows: list[LlamaRow] = []
    for form in (_json_rows(logs.plain(text), reader), reader.records, reader.table):
        fuller = set(map(_mean, rows))
        rows += [row for row in form if _mean(row) not in fuller]
    if reader.headers <= 1:  # standard error may follow the one run that it belongs to
        rows = [row if row.announced.names else replace(row, announced=reader.announced) for row in rows]
    if not rows:
        raise Unreadable("it holds no row of llama-bench's, in Markdown, CSV, JSON, JSONL or SQL")
    return rows


def _mean(row: LlamaRow) -> str:
    """The row's tokens per second, rounded as in Markdown."""
    return f"{number(row.cells.get('avg_ts') or row.cells.get('t/s', '').partition(' ')[0]) or 0:.2f}"


def _json_rows(text: str, reader: "_LlamaReader") -> list[LlamaRow]:
    rows = []
    for index, record in enumerate(json_objects(text, key="avg_ts", signs=("build_commit", "model_type"))):
        known = index < len(reader.json_invocations)
        invocation = reader.json_invocations[index] if known else reader.invocation
        samples = record["samples_ts"] if isinstance(record.get("samples_ts"), list) else []
        cells = {key: str(int(value) if isinstance(value, bool) else value) for key, value in record.items()}
        rows.append(LlamaRow(cells, reader.announced, invocation, samples))
    if rows and len(_LIST_START.findall(text)) > len(_LIST_END.findall(text)):
        raise Unreadable("the JSON list has no closing bracket, so the output is cut short")
    return rows


class _LlamaReader:
    def __init__(self) -> None:
        self.records: list[LlamaRow] = []  # from CSV and SQL
        self.table: list[LlamaRow] = []
        self.announced = GgmlDevices()
        self.headers = 0
        self.invocation = LlamaInvocation()
        self.json_invocations: list[LlamaInvocation] = []  # one for each JSON row
        self._started = False  # the invocation has printed a row
        self._used = False  # rows have followed the devices' lines
        self._awaiting_build: list[LlamaRow] = []  # the rows to which the next `build:` line belongs
        self._columns: list[str] = []
        self._delimiter = "|"

    def take(self, line: str, position: int) -> None:
        cells = _cells(line.lower(), "|") if "t/s" in line.lower() else []
        if "test" in cells and "t/s" in cells:
            self._begin(cells, "|")
        elif rows := len(_JSON_ROW.findall(line)):
            self.json_invocations += [self.invocation] * rows
            self._started = True
        elif re.search(r"INSERT INTO (?:llama_bench|test)\b", line):
            self._add(self.records, *sql_row(line), position)
        elif header := _CSV_HEADER.search(line):
            self._begin([name.replace(" ", "_") for name in _cells(line.lower(), header[1])], header[1])
        elif build := _BUILD.search(line):
            while self._awaiting_build:
                self._awaiting_build.pop().cells["build_commit"] = build[1]
        elif logs.is_crash(line):
            if self._started or self.announced.names:  # standard error may stand in front of the rows
                self.invocation.crash = self.invocation.crash or line
        elif (env := logs.variables_for("llama-bench", line)) is not None:
            self.invocation, self._started = LlamaInvocation(env), False
        elif not self._take_device(line):
            take_row = self._take_markdown if self._delimiter == "|" else self._take_csv
            take_row(line, position)

    def _begin(self, columns: list[str], delimiter: str) -> None:
        """A further table without devices of its own may come from another machine."""
        self._columns, self._delimiter = columns, delimiter
        self.headers += 1
        if self._started:
            self.invocation, self._started = LlamaInvocation(), False
        if self._used:
            self.announced, self._used = GgmlDevices(), False

    def _take_device(self, line: str) -> bool:
        announced = GgmlDevices() if self._used else self.announced
        if taken := announced.take(line):
            self.announced, self._used = announced, False
        return taken

    def _take_csv(self, line: str, position: int) -> None:
        cells = _cells(line, self._delimiter) if line else []
        if self._delimiter == ";":  # a spreadsheet saved it, perhaps with decimal commas
            cells = [re.sub(r"^(\d+),(\d+)$", r"\1.\2", cell) for cell in cells]
        if any(cells) and (line.startswith('"') or len(cells) > len(self._columns) // 2):
            self._add(self.records, self._columns, [] if line.count('"') % 2 else cells, position)

    def _take_markdown(self, line: str, position: int) -> None:
        cells = _cells(line, "|") if "|" in line else []
        begun = bool(self._columns) and line.startswith("|") and not line.endswith("|") and "--" not in line
        if begun or (len(cells) > 2 and any(map(_TEST_CELL.match, cells[1:])) and self._in_table(line)):
            self._add(self.table, self._columns, [] if begun and "±" not in cells[-1] else cells, position)
            self._awaiting_build.append(self.table[-1])
        elif line and not re.search(r"[^\s|:-]", line) and len(cells) != len(self._columns) and cells:
            self._columns = []  # another table has begun

    def _in_table(self, line: str) -> bool:
        """A row without its header is still llama-bench's if it has a spread, and must not be lost."""
        return bool(self._columns) or "±" in line

    def _add(self, rows: list[LlamaRow], columns: list[str], values: list[str], position: int) -> None:
        if values and not columns:
            raise Unreadable(f"the row at line {position} has no header above it")
        if not values or len(values) != len(columns):
            raise Unreadable(f"the row at line {position} breaks off, or does not fit its header")
        rows.append(LlamaRow(dict(zip(columns, values, strict=True)), self.announced, self.invocation))
        self._used = self._started = True


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == "|":
        return [cell.strip().strip("*`") for cell in line.removeprefix("|").removesuffix("|").split("|")]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def read(text: str) -> BenchmarkReport:
    runs = read_runs(text)
    varying = [key for key in ("backend", "device") if len({getattr(run, key) for run in runs}) > 1]
    metrics = [
        replace(metric, axes=metric.axes | {key: getattr(run, key) for key in varying})
        for run in runs
        for metric in run.metrics
    ]
    main = next((run for run in runs if run.backend != "cpu"), runs[0])
    return replace(main, metrics=merged(metrics))


def read_runs(text: str) -> list[BenchmarkReport]:
    """A report for each run, since pasted text may hold several."""
    groups: dict[tuple[str, str, str, str, str], list[LlamaRow]] = {}
    for row in map(_normalized, _rows(text)):
        variables = repr(sorted(row.invocation.env.items()))
        groups.setdefault((*_device(row), row.cells.get("build_commit", ""), variables), []).append(row)
    reports = []
    for (backend, device, architecture, commit, _), rows in groups.items():
        metrics = list(map(_metric, rows, _axes(rows)))
        for run in by_run(metrics):
            run_rows = [rows[index] for index in run]
            reports.append(
                BenchmarkReport(
                    metrics=[metrics[index] for index in run],
                    backend=backend,
                    device=device,
                    architecture=architecture,
                    commit="" if commit == "unknown" else commit,
                    time=run_rows[0].cells.get("test_time", ""),
                    env=run_rows[0].invocation.env,
                    crash=next(filter(None, (row.invocation.crash for row in run_rows)), ""),
                )
            )
    return reports


def _normalized(row: LlamaRow) -> LlamaRow:
    cells = {_SHORT_NAMES.get(key, key): " ".join(value.split()) for key, value in row.cells.items()}
    cells = {key: without_point_zero(value) for key, value in cells.items()}
    prompt, generated = cells.get("n_prompt", "0"), cells.get("n_gen", "0")
    if "test" in cells:
        if not (test := _TEST.fullmatch("".join(cells["test"].lower().split()))):
            raise Unreadable(f"the test {cells['test'][:40]!r} is not like pp512, tg128 or pp512 @ d4096")
        prompt, generated, cells["depth"] = test.groups("0")
    parts = (f"{kind}{count}" for kind, count in (("pp", prompt), ("tg", generated)) if count != "0")
    cells["test"] = "+".join(parts)
    if not _TEST.fullmatch(cells["test"] or "?"):
        raise Unreadable("a row does not say how many tokens it was given or generated")
    cells.setdefault("backend", ",".join(key for key in _OLD_BACKEND_FLAGS if cells.get(key) == "1"))
    if (size := cells.get("size", "")).isdecimal() and len(size) < 20:
        unit, divisor = ("MiB", 2**20) if int(size) < 2**30 else ("GiB", 2**30)
        cells["size"] = f"{int(size) / divisor:.2f} {unit}"
    return replace(row, cells=cells)


def _backends(row: LlamaRow) -> list[str]:
    return [api_of(name.strip().lower()) for name in row.cells["backend"].split(",") if name.strip()]


def _device(row: LlamaRow) -> tuple[str, str, str]:
    """Backend, device and architecture. A GPU build that finds no device still prints its backend's name."""
    cells, announced = row.cells, row.announced
    listed = [name.strip() for name in _LISTED.findall(cells.get("gpu_info", ""))]
    if listed and not set(listed) & set(announced.names.values()):
        announced = GgmlDevices()  # those lines are another run's
    built = _backends(row)
    gpus = [name for name in built if name not in {*_ON_THE_CPU, "rpc", *announced.absent}]
    if (built and not gpus) or cells.get("gpu_info") == "" or cells.get("dev") == "none":
        return "cpu", cells.get("cpu_info", "").rpartition(", ")[2], ""
    labels = _labels(cells, gpus, list(announced.names))
    names = [announced.names[label] for label in labels if label in announced.names]
    used = [name for name in gpus if name in map(_api, labels)] or gpus or list(map(_api, labels[:1]))
    known = len(labels) == 1 and _api(labels[0]) in used
    architecture = announced.architectures.get(labels[0], "") if known else ""
    return "+".join(used), CARD_SEPARATOR.join(names or _picked(cells, listed, len(gpus))), architecture


def _labels(cells: dict[str, str], gpus: list[str], announced: list[str]) -> list[str]:
    """The labels of the devices that were used, such as "Vulkan0"."""
    if chosen := _LABEL.findall(cells.get("dev", "")):
        return chosen
    # Older ROCm builds announce "CUDA devices".
    candidates = [label for label in announced if _api(label) in gpus or gpus in ([], ["rocm"])]
    return _picked(cells, candidates, len(gpus))


def _picked(cells: dict[str, str], devices: list[str], backends: int) -> list[str]:
    """The devices that -dev, or -sm none, selects among those of the build."""
    chosen = re.findall(r"\d{1,4}", cells.get("dev", ""))
    if not chosen and cells.get("sm") == "none":
        chosen = [cells.get("main_gpu", "0")]
    if backends > 1:  # each counts its own devices, and may list the same card
        return list(dict.fromkeys(devices))
    return [device for index, device in enumerate(devices) if str(index) in chosen] or devices


def _api(label: str) -> str:
    return api_of(label.rstrip("0123456789").lower())


def _axes(rows: list[LlamaRow]) -> list[dict[str, str]]:
    """The settings that every format shows, and any other that alone tells two rows apart."""
    settings = [{key: cell for key, cell in row.cells.items() if key not in _NOT_SETTINGS} for row in rows]
    axes = [
        {key: value for key, value in setting.items() if _identifies(key, value, row)}
        for row, setting in zip(rows, settings, strict=True)
    ]
    for key in dict.fromkeys(["size", *(key for setting in settings for key in setting)]):
        alike: dict[object, list[int]] = {}
        for index, row in enumerate(rows):
            alike.setdefault((row.cells["test"], frozenset(axes[index].items())), []).append(index)
        for indices in alike.values():
            if _differ(settings[index].get(key) for index in indices):
                for index in indices:
                    axes[index][key] = settings[index].get(key, "")
    return axes


def _differ(values: Iterable[str | None]) -> bool:
    return len(set(values) - {None}) > 1


def _identifies(key: str, value: str, row: LlamaRow) -> bool:
    if key == "threads":  # its default is the machine's, so Markdown always has it only for these builds
        return not _ON_THE_CPU.isdisjoint(_backends(row))
    return key not in ("file", "size", "params") and value not in ("", *_DEFAULTS.get(key, ()))


def _metric(row: LlamaRow, axes: dict[str, str]) -> Metric:
    mean, *spread = re.split(r"\s*(?:±|\+/?-|\ufffd+|Â±|┬▒)\s*", row.cells.get("t/s", ""), maxsplit=1)
    values = row.samples or [row.cells.get("avg_ts", mean)]
    metric = make_metric(row.cells["test"], values, unit="tok/s", axes=axes)
    deviation = number(row.cells.get("stddev_ts", "".join(spread)))
    return metric if row.samples else replace(metric, deviation=deviation)
