"""Lets another of PyTorch's devices stand in for an AMD, Intel or Apple GPU, which no test machine has.

That is an NVIDIA card if PyTorch sees one, and otherwise the CPU. It tests all but the vendor's own PyTorch.
"""

import os

HOOK = """
import sys
from dataclasses import replace

def stand_in(backend):
    from gate.engine.hardware.devices import Device

    def on_this_machine():
        import torch

        def describe(torch, index):
            return Device(backend.name, index, "stand-in", "software", 1 << 32, 1 << 32)

        device_type = "cuda" if torch.cuda.is_available() else "cpu"
        return replace(backend, device_type=device_type, is_built_in=bool, describe=describe)

    return on_this_machine

if "gate.runners.worker" in sys.orig_argv:
    from gate.runners.backends import mps, rocm, xpu
    from gate.runners.system import hardware

    hardware.may_have_card_of = bool
    for module in (mps, rocm, xpu):
        make = stand_in(module.BACKEND)
        module.devices = lambda target, make=make: make().devices(target)
        module.open_device = lambda *args, make=make, **keywords: make().open_device(*args, **keywords)
"""


def environment(folder):
    (hooks := folder / "stand-in").mkdir(exist_ok=True)
    (hooks / "sitecustomize.py").write_text(HOOK)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(hooks), os.environ.get("PYTHONPATH")]))}
