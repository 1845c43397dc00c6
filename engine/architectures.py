"""The architecture that a card's name implies. A name that fits several, or a new one, implies none."""

import re

# Patterns for the start of a resolved name. The first that fits decides, so exceptions come first.
_NVIDIA = {
    r"K80": "sm_37",
    r"K[24]0[A-Z]?": "sm_35",
    r"GTX 750|M10": "sm_50",
    r"GTX 9[5-8]0|M[46]0?|Quadro M[456]000": "sm_52",
    r"P100|Quadro GP100": "sm_60",
    r"GTX? 10[3-8]0|P40?|(?:Quadro )?P\d{3,4}|Titan Xp": "sm_61",
    r"Tegra X1": "sm_53",
    r"Tegra X2": "sm_62",
    r"V100S?|Titan V|Quadro GV100": "sm_70",
    r"GTX 16\d0|RTX 20[678]0|Quadro RTX \d000|(?:Quadro )?T\d{3,4}|T4G?|Titan RTX": "sm_75",
    r"A[18]00|A30": "sm_80",
    r"RTX 2050|RTX 30[5-9]0|RTX A\d{3,4}|A(?:2|10G?|16|40)": "sm_86",
    r"RTX \d{3,4}(?: SFF)? Ada|RTX 40[5-9]0|L(?:4|20|40S?)": "sm_89",
    r"H(?:[128]00|20)|GH200": "sm_90",
    r"B[12]00|GB200": "sm_100",
    r"G?B300": "sm_103",
    r"RTX 50[5-9]0|RTX PRO \d{3,4}D?(?: SFF)? Blackwell": "sm_120",
    r"GB10": "sm_121",
}
_AMD = {
    r"RX [45][789]0": "gfx803",
    r"RX Vega (?:56|64)|Instinct MI25": "gfx900",
    r"Radeon (?:Pro )?VII|Instinct MI[56]0": "gfx906",
    r"Instinct MI100": "gfx908",
    r"Instinct MI2[15]0X?": "gfx90a",
    r"Instinct MI3(?:0[08]|25)[AX]?": "gfx942",
    r"Instinct MI35[05]X": "gfx950",
    r"RX 5[67]00": "gfx1010",
    r"RX 6(?:800|900|950)|Radeon Pro W6800": "gfx1030",
    r"RX 67[05]0": "gfx1031",
    r"RX 66[05]0": "gfx1032",
    r"Radeon 6[68]0M": "gfx1035",
    r"RX 7900|Radeon Pro W7[89]00": "gfx1100",
    r"RX 7[78]00": "gfx1101",
    r"RX 7600": "gfx1102",
    r"Radeon 7[468]0M": "gfx1103",
    r"Radeon 8[89]0M": "gfx1150",
    r"Radeon 80[456]0S": "gfx1151",
    r"RX 9060": "gfx1200",
    r"RX 9070|Radeon AI Pro R9700": "gfx1201",
}
_GENERATIONS = {
    r"sm_3\d": "Kepler",
    r"sm_5\d": "Maxwell",
    r"sm_6\d": "Pascal",
    r"sm_7[02]": "Volta",
    r"sm_75": "Turing",
    r"sm_8[067]": "Ampere",
    r"sm_89": "Ada",
    r"sm_90a?": "Hopper",
    r"sm_1[012]\d[af]?": "Blackwell",
    r"gfx803": "Polaris",
    r"gfx90[0269c]": "Vega",
    r"gfx908": "CDNA",
    r"gfx90a": "CDNA 2",
    r"gfx94\d": "CDNA 3",
    r"gfx950": "CDNA 4",
    r"gfx101\d": "RDNA",
    r"gfx103\d": "RDNA 2",
    r"gfx110\d": "RDNA 3",
    r"gfx115\d": "RDNA 3.5",
    r"gfx120\d": "RDNA 4",
}


def implied(vendor: str, name: str) -> str:
    rules = {"NVIDIA": _NVIDIA, "AMD": _AMD}.get(vendor, {})
    if vendor == "AMD" and (chip := re.search(r"\((gfx\w+)\)", name)):
        return chip[1]
    return next((found for start, found in rules.items() if re.match(rf"(?:{start})(?: |$)", name)), "")


def generation(architecture: str) -> str:
    """The maker's word for it, such as "Turing" for sm_75. Empty if there is none."""
    return next((word for pattern, word in _GENERATIONS.items() if re.fullmatch(pattern, architecture)), "")
