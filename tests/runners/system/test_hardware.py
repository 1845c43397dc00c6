import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gate.engine.api.declaration import Route
from gate.engine.case import SMOKE
from gate.engine.hardware.devices import Device
from gate.runners.backends import identify
from gate.runners.config.project import BUNDLED, Project
from gate.runners.job import Job
from gate.runners.run import plan
from gate.runners.system import hardware, stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
from gate.runners.worker.discovery import RouteDevices

AMDGPU_IDS = "744C,\tC8,\tAMD Radeon RX 7900 XTX\n744C,\tCC,\tAMD Radeon RX 7900 XT\n"
PCI_IDS = "1002  AMD\n\t56a0  Other [Wrong]\n8086  Intel Corporation\n\t56a0  DG2 [Arc A770]\n"


def reported(name, backend="rocm", **known):
    return Device(backend, 0, name, "gpu", 0, 0, **known)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def add_card(root, minor, pci_id, *, revision="c8", driver="amdgpu", gfx=0, **files):
    vendor, chip = pci_id.split(":")
    files |= {"vendor": f"0x{vendor}", "device": f"0x{chip}", "revision": f"0x{revision}"}
    files["uevent"] = f"DRIVER={driver}\nPCI_SLOT_NAME=0000:{minor:x}:00.0"
    write(root / f"sys/class/drm/renderD{minor}/device", files)
    properties = f"gfx_target_version {gfx}\ndrm_render_minor {minor}"
    write(root, {f"sys/class/kfd/kfd/topology/nodes/{minor}/properties": properties})


@pytest.fixture
def root(tmp_path, monkeypatch):
    tables = {"usr/share/libdrm/amdgpu.ids": AMDGPU_IDS, "usr/share/misc/pci.ids": PCI_IDS}
    write(tmp_path, tables | {"proc/sys/kernel/osrelease": "6.19.4"})
    monkeypatch.setattr(hardware, "installed", lambda: list(hardware.sysfs_cards(tmp_path)))
    return tmp_path


def test_an_amd_card_is_told_from_its_sibling_by_revision(root):
    add_card(root, 128, "1002:744c", revision="cc", gfx=110000, unique_id="xt")
    add_card(root, 129, "1002:744c", gfx=110000, unique_id="xtx")
    write(root, {"sys/module/amdgpu/version": "6.10.5"})

    device = identify(reported("Radeon RX 7900 XTX", "ggml-hip"))

    assert (device.uuid, device.architecture, device.properties) == (
        "xtx",
        "gfx1100",
        {"pci_id": "1002:744c"},
    )
    assert (device.driver_family, device.driver_version) == ("amdgpu", "6.10.5")


@pytest.mark.parametrize(("packed", "target"), [(110501, "gfx1151"), (90010, "gfx90a")])
def test_an_ambiguous_name_is_settled_by_the_only_card(root, packed, target):
    add_card(root, 128, "1002:1586", gfx=packed)

    device = identify(reported("AMD Radeon Graphics"))

    assert (device.architecture, device.properties["pci_id"], device.driver_version) == (
        target,
        "1002:1586",
        "6.19.4",
    )


def test_an_ambiguous_name_is_never_guessed_between_two_cards(root):
    add_card(root, 128, "1002:164e", gfx=100306)
    add_card(root, 129, "1002:744c", gfx=110000, unique_id="xtx")

    device = identify(reported("AMD Radeon Graphics"))

    assert (device.uuid, device.architecture, device.properties) == ("", "", {})
    assert device.driver_family == "amdgpu"


def test_identical_cards_give_an_architecture_and_no_uuid(root):
    for minor in (128, 129):
        add_card(root, minor, "1002:744c", gfx=110000, unique_id=minor)

    device = identify(reported("AMD Radeon RX 7900 XTX"))

    assert (device.uuid, device.architecture) == ("", "gfx1100")


def test_a_card_that_is_not_installed_borrows_nothing(root):
    add_card(root, 128, "1002:744c", gfx=110000)

    assert identify(reported("AMD Radeon RX 7900 XT")) == reported("AMD Radeon RX 7900 XT")


def test_an_intel_card_is_named_from_the_pci_table(root):
    add_card(root, 128, "8086:56a0", driver="i915")
    add_card(root, 129, "8086:a780", driver="i915")

    device = identify(reported("Intel(R) Arc(TM) A770 Graphics", "sycl"))

    assert (device.driver_family, device.properties) == ("i915", {"pci_id": "8086:56a0"})


def test_vulkan_has_its_own_drivers_version_and_never_the_kernels(root):
    add_card(root, 128, "1002:744c", gfx=110000)
    radv = reported(
        "AMD Radeon RX 7900 XTX (RADV NAVI31)", "vulkan", driver_family="Mesa radv", driver_version="26.0.2"
    )
    amdvlk = reported("AMD Radeon RX 7900 XTX", "vulkan", driver_family="AMDVLK", driver_version="2025.Q2.1")
    named = reported(radv.name, "ggml-vulkan")

    asked = hardware.complete(named, hardware.reachable("vulkan", [amdvlk, radv]))
    unasked = hardware.complete(named, hardware.reachable("vulkan", []))

    assert (asked.driver_version, asked.architecture) == ("26.0.2", "gfx1100")
    assert (unasked.driver_version, unasked.architecture) == ("", "gfx1100")


def test_a_drivers_version_is_not_put_under_another_family(root):
    add_card(root, 128, "1002:744c")

    assert identify(reported("Radeon RX 7900 XTX", driver_family="ROCm")).driver_version == ""


def test_software_and_cpu_devices_are_not_gpus(root):
    add_card(root, 128, "1002:744c", gfx=110000)

    assert hardware.complete(reported("llvmpipe (LLVM 15.0.6, 256 bits)", "vulkan"), []).kind == "software"
    cpu = identify(reported("AMD Ryzen 9 7950X", "ggml-cpu"))
    assert (cpu.kind, cpu.driver_family) == ("cpu", "")


def test_a_card_that_vulkan_misses_gets_its_cause(root, monkeypatch, snapshot):
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.delenv(name, raising=False)
    add_card(root, 128, "1002:744c")
    software = replace(reported("llvmpipe (LLVM 15.0.6, 256 bits)", "vulkan"), kind="software")

    def cause(*devices):
        return hardware.missed_by_vulkan(hardware.installed(), [software, *devices]).get(
            "vulkan on RX 7900 XTX"
        )

    assert cause().replace(str(root), "") == snapshot(name="no node")
    write(root, {"dev/dri/renderD128": ""})
    assert cause() == snapshot(name="no driver")
    assert cause(reported("AMD Radeon RX 7900 XTX (RADV NAVI31)", "vulkan")) is None
    monkeypatch.setenv("VK_DRIVER_FILES", "lvp_icd.json")
    assert "VK_DRIVER_FILES" in cause()
    monkeypatch.setattr(hardware.os, "access", lambda *_: False)  # root may open anything
    assert "renderD128" in cause()
    assert (root / "dev/dri/renderD128").group() in cause().replace(str(root), "")


@pytest.mark.slow
def test_a_software_device_does_not_cover_a_card_that_vulkan_misses(root, monkeypatch, tmp_path):
    for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.delenv(name, raising=False)
    add_card(root, 128, "1002:744c")
    devices = [replace(reported("llvmpipe (LLVM 15.0.6, 256 bits)", "vulkan"), kind="software")]
    monkeypatch.setattr(plan, "probe_all", lambda *_: [RouteDevices(Route("vulkan"), devices)])

    def gaps(*backends, suite=BUNDLED):
        job = Job(project=Project.containing(tmp_path), suite=suite, profile=SMOKE, limits=Limits())
        job = replace(job, backends=backends, selection="vulkan and silu")
        return plan.plan_suite(job, suite, WorkerContext(tmp_path)).untested

    (gap,) = gaps("vulkan")
    assert gap.required
    assert "RX 7900 XTX" in gap.reason
    assert gaps("vulkan:0") == gaps() == []
    (suite := tmp_path / "gate_suite.py").write_text(f"import {BUNDLED}")
    (expected,) = gaps(suite=str(suite))
    assert expected.backend == "vulkan"
    assert not expected.required
    assert expected.tests == gap.tests > 0
    assert gaps("vulkan:0", suite=str(suite)) == []
    monkeypatch.setenv("VK_DRIVER_FILES", "lvp_icd.json")
    assert gaps("vulkan") == gaps(suite=str(suite)) == []


@pytest.mark.parametrize(
    ("reported_name", "given", "filed"),
    [
        ("AMD Radeon Graphics", "Radeon 780M", "Radeon 780M"),
        ("AMD Radeon Graphics", "RTX 3090", "AMD Radeon Graphics [1002:15bf]"),
        ("AMD Radeon Graphics", "RX 7900 XTX", "AMD Radeon Graphics [1002:15bf]"),
        ("Intel(R) Graphics", "Radeon 780M", "Intel Graphics [1002:15bf]"),
        ("Tesla V100", "V100 SXM2 32GB", "V100 SXM2 32GB"),
        ("Tesla V100", "A100 PCIe 40GB", "V100 [1002:15bf]"),
        ("NVIDIA GPU", "RTX 3090", "RTX 3090"),
    ],
)
def test_a_given_name_never_files_one_cards_results_under_another(root, reported_name, given, filed):
    add_card(root, 128, "1002:15bf")
    add_card(root, 129, "1002:744c")
    device = reported(reported_name, "vulkan", properties={"pci_id": "1002:15bf"})

    assert stacks.identify(device, card_name=given).stack.card == filed


def test_a_macs_driver_is_its_system():
    profile = {
        "SPDisplaysDataType": [{"_name": "Apple M1 Max", "sppci_model": "Apple M1 Max", "sppci_cores": "32"}],
        "SPSoftwareDataType": [{"os_version": "macOS 15.3.1 (24D70)", "local_host_name": "studio"}],
    }
    device = reported("MTL0 (Apple M1 Max)", "metal")

    completed = hardware.complete(device, hardware.mac_cards(json.dumps(profile)))

    assert completed == replace(device, driver_family="macOS", driver_version="15.3.1")


@pytest.mark.parametrize("profile", ["", "[]", "{}", '{"SPDisplaysDataType": [3]}'])
def test_an_unreadable_profile_names_no_card(profile):
    assert hardware.mac_cards(profile) == []


def test_nvidia_cards_come_from_nvml(monkeypatch):
    answers = {
        "nvmlInit": None,
        "nvmlSystemGetDriverVersion": "580.95.05",
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": "handle",
        "nvmlDeviceGetHandleByUUID": "handle",
        "nvmlDeviceGetUUID": "GPU-1234",
        "nvmlDeviceGetName": "Tesla T4",
        "nvmlDeviceGetPciInfo": SimpleNamespace(pciDeviceId=0x1EB810DE),
        "nvmlDeviceGetCudaComputeCapability": (7, 5),
        "nvmlDeviceGetEnforcedPowerLimit": 70_000,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(hardware.pynvml, name, lambda *_, answer=answer: answer)

    device = hardware.complete(reported("Tesla T4", "cuda"), list(hardware.nvidia_cards()))

    assert (device.uuid, device.architecture, device.driver_version) == ("1234", "sm_75", "580.95.05")
    assert device.properties == {"pci_id": "10de:1eb8"}


def test_a_card_that_is_split_is_listed_as_its_mig_slices(monkeypatch):
    def slice_at(handle, index):
        if index != 1:
            raise hardware.pynvml.NVMLError(hardware.pynvml.NVML_ERROR_NOT_FOUND)
        return "slice"

    answers = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.95.05",
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": lambda index: "card",
        "nvmlDeviceGetUUID": {"card": "GPU-1234", "slice": "MIG-5678"}.get,
        "nvmlDeviceGetName": {"card": "NVIDIA A30", "slice": "NVIDIA A30 MIG 1g.6gb"}.get,
        "nvmlDeviceGetPciInfo": lambda handle: SimpleNamespace(pciDeviceId=0x20B710DE),
        "nvmlDeviceGetMigMode": lambda handle: [1, 1],
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: 4,
        "nvmlDeviceGetMigDeviceHandleByIndex": slice_at,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(hardware.pynvml, name, answer)

    assert list(map(hardware.cuda_name_of, hardware.nvidia_cards())) == ["MIG-5678"]
