import json

import pytest

from tests.e2e.corpus.scoring import detection, scores

pytestmark = pytest.mark.slow


def test_each_peer_catches_a_gross_fault_and_misses_a_subtle_one(tmp_path):
    chosen = "codes_truncated or subnormal_scale_flushed"
    peers = ["--method=test-backend-ops", "--method=allclose"]
    results = scores(tmp_path, "--suite=faulty_formats", "-k", chosen, *peers)

    assert {(score["method"], score["test"].split("/")[1]): score["verdict"] for score in results} == {
        ("test-backend-ops", "quantize"): "alarm",
        ("test-backend-ops", "dequantize"): "pass",
        ("allclose", "quantize"): "alarm",
        ("allclose", "dequantize"): "pass",
    }


def _write(path, *rows):
    common = {"method": "gate", "device": path.stem, "detail": "why", "duration_s": 1}
    names = ("set", "test", "seed", "verdict")
    path.write_text(json.dumps([common | dict(zip(names, row, strict=True)) for row in rows]))
    return path


def test_merging_joins_machines_and_keeps_held_out_kernels_apart(tmp_path, snapshot):
    cpu, gpu = "cpu/gelu/tail.a[F32]", "cuda/gelu/tail.b[F32]"
    here = _write(tmp_path / "here.json", ("faulty", cpu, 0, "alarm"), ("faulty", cpu, 1, "pass"))
    there = _write(
        tmp_path / "there.json",
        ("faulty", gpu, 0, "alarm"),
        ("faulty", gpu, 1, "alarm"),
        ("held_out", "cpu/silu/race.c[F32]", 0, "alarm"),
    )

    ran = detection("--merge", here, there)

    assert ran.returncode == 0
    assert ran.stdout == snapshot


def test_a_kernel_that_could_not_run_is_no_catch(tmp_path):
    path = _write(tmp_path / "here.json", ("faulty", "cuda/gelu/tail.b[F32]", 0, "no_answer"))

    ran = detection("--merge", path)

    assert ran.returncode == 3
    assert "| tail | 0 of 1 |" in ran.stdout


def test_a_backend_with_no_device_gives_no_score(snapshot):
    ran = detection("--backend=cuda", "--method=gate", "--suite=faulty_cuda")

    assert ran.returncode == 3
    assert ran.stdout == snapshot
