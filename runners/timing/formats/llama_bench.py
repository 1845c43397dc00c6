"""llama-bench. One run gives the same names and axes in Markdown, CSV, JSON, JSONL and SQL."""

import re
from collections.abc import Iterable
from dataclasses import replace

from gate.engine.devices import api_of
from gate.runners.commands.formats.ggml_lines import Announced
from gate.runners.timing.formats.figures import by_run, figure, merged, number, whole
from gate.runners.timing.formats.llama_rows import LlamaRow, rows_of
from gate.runners.timing.formats.readings import BenchmarkReport, Metric, Unreadable

SEVERAL = " + "  # between the names of the cards that shared a run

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


def read(text: str) -> BenchmarkReport:
    parts = readings(text)
    varying = [key for key in ("backend", "device") if len({getattr(part, key) for part in parts}) > 1]
    figures = [
        replace(one, axes=one.axes | {key: getattr(part, key) for key in varying})
        for part in parts
        for one in part.figures
    ]
    main = next((part for part in parts if part.backend != "cpu"), parts[0])
    return replace(main, figures=merged(figures))


def readings(text: str) -> list[BenchmarkReport]:
    """One for each run, since a comment may hold several."""
    groups: dict[tuple[str, str, str, str, str], list[LlamaRow]] = {}
    for row in map(_unified, rows_of(text)):
        variables = repr(sorted(row.invocation.env.items()))
        groups.setdefault((*_place(row), row.cells.get("build_commit", ""), variables), []).append(row)
    found = []
    for (backend, device, architecture, commit, _), rows in groups.items():
        figures = list(map(_figure, rows, _axes(rows)))
        for run in by_run(figures):
            own = [rows[index] for index in run]
            found.append(
                BenchmarkReport(
                    figures=[figures[index] for index in run],
                    backend=backend,
                    device=device,
                    architecture=architecture,
                    commit="" if commit == "unknown" else commit,
                    time=own[0].cells.get("test_time", ""),
                    env=own[0].invocation.env,
                    crash=next(filter(None, (row.invocation.crash for row in own)), ""),
                )
            )
    return found


def _unified(row: LlamaRow) -> LlamaRow:
    cells = {_SHORT_NAMES.get(key, key): whole(" ".join(value.split())) for key, value in row.cells.items()}
    prompt, generated = cells.get("n_prompt", "0"), cells.get("n_gen", "0")
    if "test" in cells:
        if not (test := _TEST.fullmatch("".join(cells["test"].lower().split()))):
            raise Unreadable(
                f"the test {cells['test'][:40]!r} is not spelt like pp512, tg128 or pp512 @ d4096"
            )
        prompt, generated, cells["depth"] = test.groups("0")
    parts = (f"{kind}{count}" for kind, count in (("pp", prompt), ("tg", generated)) if count != "0")
    cells["test"] = "+".join(parts)
    if not _TEST.fullmatch(cells["test"] or "?"):
        raise Unreadable("a row does not say how many tokens it was given or generated")
    cells.setdefault("backend", ",".join(key for key in _OLD_BACKEND_FLAGS if cells.get(key) == "1"))
    if (size := cells.get("size", "")).isdecimal() and len(size) < 20:
        cells["size"] = (
            f"{int(size) / 2**20:.2f} MiB" if int(size) < 2**30 else f"{int(size) / 2**30:.2f} GiB"
        )
    return replace(row, cells=cells)


def _backends(row: LlamaRow) -> list[str]:
    return [api_of(name.strip().lower()) for name in row.cells["backend"].split(",") if name.strip()]


def _place(row: LlamaRow) -> tuple[str, str, str]:
    """Backend, device and architecture. A GPU build that finds no device still prints its backend's name."""
    cells, announced = row.cells, row.announced
    listed = [name.strip() for name in _LISTED.findall(cells.get("gpu_info", ""))]
    if listed and not set(listed) & set(announced.names.values()):
        announced = Announced()  # those lines are another run's
    built = _backends(row)
    gpus = [name for name in built if name not in {*_ON_THE_CPU, "rpc", *announced.absent}]
    if (built and not gpus) or cells.get("gpu_info") == "" or cells.get("dev") == "none":
        return "cpu", cells.get("cpu_info", "").rpartition(", ")[2], ""
    labels = _labels(cells, gpus, list(announced.names))
    names = [announced.names[label] for label in labels if label in announced.names]
    used = [name for name in gpus if name in map(_api, labels)] or gpus or list(map(_api, labels[:1]))
    known = len(labels) == 1 and _api(labels[0]) in used
    architecture = announced.architectures.get(labels[0], "") if known else ""
    return "+".join(used), SEVERAL.join(names or _picked(cells, listed, len(gpus))), architecture


def _labels(cells: dict[str, str], gpus: list[str], announced: list[str]) -> list[str]:
    """Of the devices that were used, such as "Vulkan0"."""
    if chosen := _LABEL.findall(cells.get("dev", "")):
        return chosen
    # Older ROCm builds announce "CUDA devices".
    own = [label for label in announced if _api(label) in gpus or gpus in ([], ["rocm"])]
    return _picked(cells, own, len(gpus))


def _picked(cells: dict[str, str], devices: list[str], backends: int) -> list[str]:
    """Those of a build's devices that -dev, or -sm none, leaves."""
    chosen = re.findall(r"\d{1,4}", cells.get("dev", ""))
    if not chosen and cells.get("sm") == "none":
        chosen = [cells.get("main_gpu", "0")]
    if backends > 1:  # each counts its own devices, and may list the same card
        return list(dict.fromkeys(devices))
    return [one for index, one in enumerate(devices) if str(index) in chosen] or devices


def _api(label: str) -> str:
    return api_of(label.rstrip("0123456789").lower())


def _axes(rows: list[LlamaRow]) -> list[dict[str, str]]:
    """The settings that every format shows, and any other that alone tells two rows apart."""
    settings = [{key: one for key, one in row.cells.items() if key not in _NOT_SETTINGS} for row in rows]
    axes = [
        {key: value for key, value in own.items() if _identifies(key, value, row)}
        for row, own in zip(rows, settings, strict=True)
    ]
    for key in dict.fromkeys(["size", *(key for own in settings for key in own)]):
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


def _figure(row: LlamaRow, axes: dict[str, str]) -> Metric:
    mean, *spread = re.split(r"\s*(?:±|\+/?-|\ufffd+|Â±|┬▒)\s*", row.cells.get("t/s", ""), maxsplit=1)
    values = row.samples or [row.cells.get("avg_ts", mean)]
    found = figure(row.cells["test"], values, unit="tok/s", axes=axes)
    deviation = number(row.cells.get("stddev_ts", "".join(spread)))
    return found if row.samples else replace(found, deviation=deviation)
