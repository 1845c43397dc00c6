from dataclasses import replace
from types import SimpleNamespace

import pytest

from gate.engine.hardware.devices import Device
from gate.runners.external import device_evidence
from tests.support.external import TURING, cargo_log, outcomes, sample

CUDA = "backends = ['cuda']\nevidence.cuda = 'CUDA device: (.+)'\n"
BOTH = CUDA.replace("'cuda'", "'cuda', 'vulkan'") + "evidence.vulkan = 'Vulkan device: (.+)'\n"
BOTH_WITHOUT_PATTERNS = "backends = ['cuda', 'vulkan']"
ON_CUDA = "CUDA device: NVIDIA GeForce RTX 2080 Ti"
LLVMPIPE = Device("vulkan", 0, "llvmpipe (LLVM 15.0.6, 256 bits)", "software", 0, 0, driver_version="22.3.6")


@pytest.mark.slow
def test_185_ok_lines_from_a_machine_with_no_gpu_are_not_a_pass(project):
    project.write("output", cargo_log(*(f"case_{number}" for number in range(185))))
    project.write("gate.toml", "[[test]]\nname='unit'\ncommand='cat output'\nformat='cargo'\nbackends='cuda'")
    project.install_cards("RTX 2080 Ti")

    ran = project.run()

    assert ran.code == 3, ran
    assert list(ran.outcomes.values()) == ["error"] * 185
    assert ran.out.count("evidence.cuda = ") == 1


def test_a_suite_that_runs_cuda_and_skips_vulkan_passes_on_cuda_alone(commands):
    commands.cards = [TURING]

    run = commands.printing(cargo_log("adds", printed=f"{ON_CUDA}\nno shaderFloat16, skipping"), BOTH)

    assert outcomes(run) == {"cuda/unit/adds": "pass", "vulkan/unit/adds": "error"}
    assert run.exit_code == 3
    assert (run.devices[0].stack.label, run.devices[0].stack.driver) == (
        "RTX 2080 Ti (sm_75)",
        "NVIDIA 615.71.09",
    )


def test_a_failure_counts_without_evidence(commands):
    run = commands.printing(cargo_log("adds", "rounds ... FAILED"), CUDA, then="exit 101")

    assert outcomes(run) == {"cuda/unit/adds": "error", "cuda/unit/rounds": "fail"}


def test_a_failure_is_blamed_on_the_backend_that_ran(commands):
    run = commands.printing(cargo_log("rounds ... FAILED", printed=ON_CUDA), BOTH, then="exit 101")

    assert outcomes(run) == {"cuda/unit/rounds": "fail", "vulkan/unit/rounds": "error"}


def test_a_test_named_for_a_backend_counts_for_it_alone(commands):
    log = cargo_log(
        "vulkan::rounds ... FAILED",
        "cuda_adds",
        "matches_cuda",
        printed=f"{ON_CUDA}\nVulkan device: RTX 2080 Ti",
    )

    assert outcomes(commands.printing(log, BOTH)) == {
        "cuda/unit/cuda_adds": "pass",
        "cuda/unit/matches_cuda": "pass",
        "vulkan/unit/vulkan::rounds": "fail",
        "vulkan/unit/matches_cuda": "pass",
    }


def test_a_backend_whose_tests_all_skip_is_not_covered_by_the_other(commands):
    log = cargo_log(
        "cuda::adds", "vulkan::adds ... ignored", printed=f"{ON_CUDA}\nVulkan device: RTX 2080 Ti"
    )

    assert outcomes(commands.printing(log, BOTH))["vulkan/unit"] == "error"


@pytest.mark.parametrize(
    "printed",
    ["CUDA device: none", "CUDA device: no NVIDIA GPU found", f"{ON_CUDA}\nCUDA device: Tesla T4", ""],
    ids=["none", "a denial", "two cards", "nothing"],
)
def test_a_match_that_names_no_single_device_is_no_evidence(commands, printed, snapshot):
    [result] = commands.printing(cargo_log("adds", printed=printed), CUDA).results

    assert result.outcome == "error"
    assert result.reason == snapshot


@pytest.mark.parametrize(
    ("printed", "installed", "outcome"),
    [
        ("NVIDIA GeForce RTX 3090", "NVIDIA GeForce RTX 2080 Ti", "error"),
        ("V100", "NVIDIA GeForce RTX 2080 Ti", "error"),
        ("AMD Radeon RX 7900 XTX", "NVIDIA GeForce RTX 2080 Ti", "error"),
        ("RTX 2080 Ti", "NVIDIA GeForce RTX 2080 Ti", "pass"),
        ("H100", "NVIDIA H100 80GB HBM3", "pass"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA A100-SXM4-40GB", "pass"),
        ("AMD Radeon RX 7900 XTX (RADV NAVI31)", "AMD Graphics", "pass"),
    ],
)
def test_only_a_card_that_is_here_is_credited(commands, printed, installed, outcome):
    commands.cards = [replace(TURING, name=installed)]

    run = commands.printing(
        cargo_log("adds", printed=printed), "backends='vulkan'\nevidence.vulkan='^([A-Z].+)'"
    )

    assert outcomes(run) == {"vulkan/unit/adds": outcome}
    assert run.tested_a_gpu == (outcome == "pass")


@pytest.mark.parametrize("printed", ["", ON_CUDA])
@pytest.mark.parametrize("chosen", [(), ("cpu", "cuda")])
def test_a_backend_with_no_device_is_untested_and_spoils_no_other(commands, printed, chosen):
    commands.cards = []

    run = commands.printing(
        cargo_log("adds", printed=printed), CUDA.replace("'cuda'", "'cpu', 'cuda'"), backends=chosen
    )

    assert outcomes(run) == {"cpu/unit/adds": "pass"}
    assert [entry.backend for entry in run.untested] == ["cuda"]
    assert run.untested[0].required == bool(chosen)
    assert [gap.kind for gap in run.gaps] == ["backend_failed" if chosen else "backend_untested"]


def test_a_failure_is_kept_on_a_machine_with_no_device(commands):
    commands.cards = []

    run = commands.printing(cargo_log("adds", "rounds ... FAILED"), CUDA, then="kill -SEGV $$")

    assert outcomes(run) == {"cuda/unit/rounds": "fail", "cuda/unit": "crash"}
    assert [entry.backend for entry in run.untested] == ["cuda"]


@pytest.mark.slow
def test_a_benchmark_is_not_credited_to_a_card_that_is_not_here(project):
    project.write("gate.toml", "[[bench]]\nname='b'\ncommand='cat timing'\nformat='jsonl'\nbackend='cuda'")
    project.write("timing", '{"name": "pp", "value": 1, "unit": "s", "device": "RTX 3090"}')
    project.commit()
    project.install_cards("RTX 2080 Ti")

    ran = project.compare(base="HEAD")

    assert ran.code == 3, ran
    assert "RTX 3090" not in [device["stack"]["card"] for device in ran.run["devices"]]


def test_an_unknown_card_counts_once_the_user_names_it(commands):
    log, keys = cargo_log("adds", printed="on Ascend910B"), "backends='cann'\nevidence.cann='^on (.+)'"

    assert commands.printing(log, keys).exit_code == 3
    assert commands.printing(log, keys, card="Ascend910B").exit_code == 0


@pytest.mark.parametrize("pattern", ["Vulkan device: (.+)", "Vulkan device"])
def test_llvmpipe_is_labelled_a_software_device(commands, pattern):
    log = cargo_log("adds", printed=f"Vulkan device: {LLVMPIPE.name}")

    run = commands.printing(log, f"backends='ggml-vulkan'\nevidence.ggml-vulkan='{pattern}'")

    assert run.exit_code == 0
    assert not run.tested_a_gpu
    assert run.devices[0].stack.label == "llvmpipe (software device)"


def test_a_pattern_with_no_name_needs_a_machine_with_one_kind_of_device(commands):
    log, keys = cargo_log("adds", printed="using Vulkan"), "backends='vulkan'\nevidence.vulkan='using Vulkan'"
    commands.vulkan = [TURING]
    assert commands.printing(log, keys).tested_a_gpu

    commands.vulkan = [TURING, LLVMPIPE]
    assert commands.printing(log, keys).exit_code == 3


def test_a_pattern_sees_what_junit_wraps(commands):
    run = commands.printing(sample("junit.pytest.xml"), CUDA, format="junit")

    assert outcomes(run)["cuda/unit/test_ops::test_adds"] == "pass"
    assert run.devices[0].stack.card == "RTX 2080 Ti"


def test_backend_ops_names_its_own_device(commands):
    commands.vulkan = [LLVMPIPE]

    run = commands.printing(sample("test-backend-ops.test.mesa22.3.6.txt"), format="test-backend-ops")

    [device] = run.devices
    assert (run.exit_code, len(run.results), device.id) == (0, 4, "vulkan:0/test:unit")
    assert (device.stack.kind, device.stack.driver_version) == ("software", "22.3.6")


def test_backend_ops_csv_takes_the_device_from_standard_error(commands):
    rows, stderr = (sample(f"test-backend-ops.test.mesa26.2.3.{end}") for end in ("csv", "stderr.txt"))
    commands.cards = []

    named = commands.printing(rows, format="test-backend-ops", stderr=stderr)
    nameless = commands.printing(rows, format="test-backend-ops")

    assert [result.outcome for result in named.results] == ["pass", "pass", "fail", "fail"]
    assert [result.outcome for result in nameless.results] == ["error", "error", "fail", "fail"]


@pytest.mark.parametrize("keys", ["", "backends='vulkan'"])
def test_no_device_and_all_backends_passed_is_not_a_pass(commands, keys):
    run = commands.printing(sample("test-backend-ops.no-device.txt"), keys, format="test-backend-ops")

    assert [result.outcome for result in run.results] == ["error"]
    assert "No devices found" in run.results[0].reason


def test_backend_ops_on_one_backend_does_not_stand_in_for_another(commands):
    run = commands.printing(
        sample("test-backend-ops.test.mesa22.3.6.txt"), "backends='cuda'", format="test-backend-ops"
    )

    assert outcomes(run)["cuda/unit"] == "error"


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "code"), [("backends='cuda'", 0), (BOTH_WITHOUT_PATTERNS, 3), (CUDA, 3)])
def test_a_process_seen_on_the_card_is_evidence_for_a_sole_backend_with_no_pattern(
    commands, monkeypatch, keys, code
):
    def processes(_):
        listed = (commands.root / "pid").read_text()
        (commands.root / "asked").touch()
        return [SimpleNamespace(pid=int(listed))]

    commands.cards = [TURING]
    monkeypatch.setattr(
        device_evidence,
        "_read",
        lambda _: "/usr/lib/libcuda.so.1" if (commands.root / "pid").exists() else "",
    )
    monkeypatch.setattr(device_evidence.pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(device_evidence.pynvml, "nvmlDeviceGetComputeRunningProcesses", processes)
    monkeypatch.setattr(device_evidence.pynvml, "nvmlDeviceGetGraphicsRunningProcesses", lambda _: [])
    wait = "echo $$ > new; mv new pid; "
    wait += "until [ -e asked ]; do sleep 0.05; done" if keys != BOTH_WITHOUT_PATTERNS else "sleep 0.2"
    wait += "; sleep 0.3"

    run = commands.printing(cargo_log("adds"), keys, then=wait)

    assert run.exit_code == code
    assert [device.uuid for device in run.devices if device.uuid] == (["u1"] if code == 0 else [])


@pytest.mark.parametrize(
    ("library", "busy_ns", "seen"),
    [("libvulkan.so.1", 9, True), ("libvulkan.so.1", 0, False), ("libGL.so", 9, False)],
)
def test_fdinfo_shows_a_process_that_did_work_through_the_backend(tmp_path, library, busy_ns, seen):
    card = Device("", 0, "AMD Radeon RX 7900 XTX", "gpu", 0, 0, properties={"bus": "0000:03:00.0"})
    (tmp_path / "7/fdinfo").mkdir(parents=True)
    (tmp_path / "7/maps").write_text(f"7f00-7f01 r-xp 0 0:0 1 /usr/lib/{library}\n")
    info = f"drm-pdev:\t0000:03:00.0\ndrm-engine-capacity-video:\t2\ndrm-engine-compute:\t{busy_ns} ns\n"
    (tmp_path / "7/fdinfo/5").write_text(info)
    watcher = device_evidence.CardWatcher("vulkan", [card], proc=tmp_path)

    watcher.look([7])

    assert watcher.seen == ([card] if seen else [])
