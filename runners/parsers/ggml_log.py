"""Lines that several of llama.cpp's programs print: the devices that ggml found, and SQL rows."""

import csv
import re

_VULKAN_DEVICE = re.compile(r"(?:ggml_vulkan: (\d+) =|Vulkan(\d+):) (.+?)(?: \([^()]*\))? \| uma")
_CUDA_HEADING = re.compile(r"found \d+ (CUDA|ROCm|MUSA) devices", re.I)
_CUDA_DEVICE = re.compile(r"Device (\d+): (.+?), (?:compute capability (\d+)\.(\d)|(gfx[0-9a-f]*))")
_METAL_DEVICE = re.compile(r"ggml_metal\w*: GPU name: +(?:(MTL\d+)(?: \((.+)\))?|(.+))")
_NO_DEVICE = re.compile(r"ggml_vulkan: No devices found|ggml_cuda_init: failed to initialize (\w+)")
_INSERT = re.compile(r"INSERT INTO \w+ \(([\w, ]*)\) VALUES \((.*)\);$")


class GgmlDevices:
    """The devices that ggml lists when it starts, by their labels, such as "Vulkan0"."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.architectures: dict[str, str] = {}
        self.absent: set[str] = set()  # backends, in lower case, that found no device
        self._family = "CUDA"  # of the "Device 0:" lines

    def take(self, line: str) -> bool:
        """Returns whether the line was about a device."""
        if vulkan := _VULKAN_DEVICE.search(line):
            self.names[f"Vulkan{vulkan[1] or vulkan[2]}"] = vulkan[3]
        elif heading := _CUDA_HEADING.search(line):
            self._family = heading[1]
        elif cuda := _CUDA_DEVICE.match(line):
            label = f"{'ROCm' if cuda[5] else self._family}{cuda[1]}"
            self.names[label] = cuda[2]
            if cuda[5] or self._family == "CUDA":  # older ROCm builds print a capability that means nothing
                self.architectures[label] = cuda[5] or f"sm_{cuda[3]}{cuda[4]}"
        elif metal := _METAL_DEVICE.match(line):
            if name := metal[2] or metal[3]:  # some versions print only the label
                self.names[metal[1] or "Metal"] = name
        elif nothing := _NO_DEVICE.search(line):
            self.absent.add((nothing[1] or "vulkan").lower())
        else:
            return False
        return True


def sql_row(line: str) -> tuple[list[str], list[str]]:
    """The columns and values of an INSERT. Both are empty if it breaks off."""
    if not (insert := _INSERT.search(line)):
        return [], []
    values = next(csv.reader([insert[2]], quotechar="'", skipinitialspace=True), [])
    return re.findall(r"\w+", insert[1]), values
