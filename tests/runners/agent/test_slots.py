"""Slots and pinning. The GPUs here are descriptions; the Mesa devices are real."""

from dataclasses import replace
from pathlib import Path

import pytest

from gate.engine.api.declaration import Route
from gate.engine.errors import InfrastructureError
from gate.engine.hardware.devices import Device
from gate.runners.agent import slots
from gate.runners.agent.config import SlotSettings
from gate.runners.agent.probe import _visible, found_cards
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.discovery import probe
from tests.support import toolchains
from tests.support.records import on, run_of

V100, RADEON = "Tesla V100-SXM2-32GB", "AMD Radeon RX 7900 XTX"


def device(backend, index, name, uuid, kind="gpu"):
    return Device(backend, index, name, kind, 0, 0, uuid=uuid)


PROBED = [
    *(device("cuda", 0, V100, "aaa"), device("cuda", 1, V100, "bbb")),
    *(device("vulkan", 0, V100, "bbb"), device("vulkan", 1, RADEON, "ccc")),
    device("vulkan", 2, "llvmpipe (LLVM 15.0.6, 256 bits)", "mesa", "software"),
]
INSTALLED = [device("", 0, V100, "aaa"), device("", 0, V100, "bbb"), device("", 0, RADEON, "d00d")]


def test_a_card_is_one_slot_whichever_backends_reach_it():
    found = found_cards(PROBED, INSTALLED, [])

    backends = [[stack.backend for stack in card.stacks] for card in found]
    assert backends == [["cuda"], ["cuda", "vulkan"], ["vulkan", "rocm"], ["vulkan"]]
    assert found[1].pins == {
        "GATE_CARD_UUID": "bbb",
        "CUDA_VISIBLE_DEVICES": "GPU-bbb",
        "GGML_VK_VISIBLE_DEVICES": "0",
    }
    assert (found[2].pins["ROCR_VISIBLE_DEVICES"], found[2].pins["CUDA_VISIBLE_DEVICES"]) == ("GPU-d00d", "")
    assert slots.best_cards(found) == found[:3]


def test_story_2_a_slot_keeps_its_name_when_an_update_renames_its_card():
    renamed = [replace(PROBED[3], name="AMD Radeon Graphics", index=0), replace(PROBED[4], uuid="newer")]

    assert [card.name for card in found_cards(renamed, [], [])] == [
        card.name for card in found_cards(PROBED, INSTALLED, [])[2:]
    ]


def test_a_configured_slot_names_exactly_one_card(snapshot):
    found = found_cards(PROBED, INSTALLED, [])

    def chosen(card):
        return slots.choose_card(SlotSettings(name="a", card=card), found).uuid

    assert [*map(chosen, ["rx 7900 xtx", "GPU-bbb", found[0].name, "lavapipe"])] == [
        "ccc",
        "bbb",
        "aaa",
        "mesa",
    ]
    for card in ("V100", None, "A100"):
        with pytest.raises(InfrastructureError) as raised:
            chosen(card)
        assert str(raised.value) == snapshot


@pytest.mark.vulkan
def test_a_pinned_job_uses_no_other_device(tmp_path, snapshot):
    found = probe(
        Route("vulkan"), WorkerContext(tmp_path, variables=toolchains.old_mesa() | {"GATE_CARD_UUID": "bbb"})
    )

    assert found.devices == []
    assert found.reason == snapshot


def test_a_clusters_card_is_known_from_the_config_and_then_from_its_last_result(configure):
    tables = '[slurm]\n[[slot]]\nname = "a"\ncard = "{}"\nbackends = ["cuda", "vulkan"]'
    config = configure(tables=tables.format("V100"))
    Path(config.state).mkdir()

    def offered(config):
        return [(one.card, one.backend, one.driver_version) for one in slots.find_slots(config)["a"].stacks]

    assert offered(config) == [("V100", "cuda", ""), ("V100", "vulkan", "")]
    slots.remember(config, config.slot[0], run_of({}, devices=on("V100 SXM2 32GB", driver="580.1")))
    assert offered(config) == [("V100 SXM2 32GB", "cuda", ""), ("V100 SXM2 32GB", "vulkan", "580.1")]
    edited = configure(tables=tables.format("A100") + '\ndriver = "570.2"')
    assert offered(edited)[1] == ("A100", "vulkan", "570.2")


def test_each_vendors_card_is_shown_to_its_own_api_and_hidden_from_cuda():
    names = (V100, RADEON, "AMD Radeon RX 6600", "Intel Arc B580")
    installed = [replace(device("", 0, name, ""), properties={"bus": name}) for name in names]

    _, _, second_amd, intel = (card.pins for card in found_cards([], installed, []))

    assert (second_amd["ROCR_VISIBLE_DEVICES"], second_amd["HIP_VISIBLE_DEVICES"]) == ("1", "0")
    assert intel["ZE_AFFINITY_MASK"] == "0"
    assert second_amd["CUDA_VISIBLE_DEVICES"] == intel["CUDA_VISIBLE_DEVICES"] == ""


def test_a_mig_slice_is_a_slot_under_its_own_name(monkeypatch):
    name = "NVIDIA A100-SXM4-40GB MIG 1g.5gb"
    slices = [replace(device("", 0, name, uuid), driver_family="NVIDIA") for uuid in ("aaa", "bbb")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-bbb")

    (card,) = found_cards([device("cuda", 0, name, "bbb")], _visible(slices), [])

    assert card.pins["CUDA_VISIBLE_DEVICES"] == "MIG-bbb"
