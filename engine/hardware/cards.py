"""One name for each card, however drivers and people spell it, and the architecture that it implies.

Names are parsed by rule, since new cards appear monthly, and are never compared by substring.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher

MAX_SPELLING_CHARS = 300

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
    r"Radeon (?:HD 7900|HD 8950|R9 280X?)": "gfx600",
    r"Radeon (?:HD 7[78]00M?|HD 7970M|HD 8(?:800|970)M|7[78]00M|R[79] 370)": "gfx601",
    r"Radeon (?:HD 8[567]\d0M|R5 340|R7 240|R7 350)": "gfx602",
    r"Radeon R9 [23]90X?": "gfx701",
    r"Radeon HD 8(?:180|2[0158]0|330|400)E?": "gfx703",
    r"Radeon R7 360": "gfx704",
    r"Radeon R9 380X?": "gfx802",
    r"RX [45][5-9]0X?|RX 640|RX Vega M|Radeon R9 FURY|Radeon Pro (?:[45][5-8][05]X?|DUO)": "gfx803",
    r"Radeon Pro (?:WX [2-57][12]00|V[57]3[05]0X2?)": "gfx803",
    r"RX Vega(?: 56| 64|$)|Instinct MI25X?|Radeon Pro (?:SSG|V3[24]0L?|WX [89][12]00)": "gfx900",
    r"Radeon (?:Pro )?VII|Instinct MI[56]0": "gfx906",
    r"Instinct MI100": "gfx908",
    r"Instinct MI2[15]0X?": "gfx90a",
    r"Instinct MI3(?:0[08]|25)[AX]?": "gfx942",
    r"Instinct MI35[05]X": "gfx950",
    r"RX 5[67]00M?|Radeon Pro W5700X?": "gfx1010",
    r"Radeon Pro (?:V520|5600M)": "gfx1011",
    r"RX 5[35]00M?|Radeon Pro W5500M?": "gfx1012",
    r"RX 6(?:800|900|950)|Radeon Pro (?:W6800|V620)": "gfx1030",
    r"RX 67[05]0|RX 6(?:700|8[05]0)M": "gfx1031",
    r"RX 66[05]0[MS]?|RX 6[78]00S|Radeon Pro W6600M?": "gfx1032",
    r"RX 6[345][05]0M?|Radeon Pro W6[345]00M?": "gfx1034",
    r"Radeon 6[68]0M": "gfx1035",
    r"Radeon 610M": "gfx1036",
    r"RX 7900M?|Radeon Pro W7[89]00": "gfx1100",
    r"RX 7[78]00|RX 7800M|Radeon Pro (?:W7700|V710)": "gfx1101",
    r"RX 76[05]0[MS]?|RX 7700S|Radeon Pro W7[56]00": "gfx1102",
    r"Radeon 7[468]0M": "gfx1103",
    r"Radeon 8[89]0M": "gfx1150",
    r"Radeon 80[456]0S": "gfx1151",
    r"Radeon 8[46]0M": "gfx1152",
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
    r"gfx60\d": "GCN 1",
    r"gfx70\d": "GCN 2",
    r"gfx802": "GCN 3",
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
# The shared memory that one block may have, in KiB. On NVIDIA's cards, a kernel must opt in to more than 48.
_SHARED_KIB = {
    r"sm_[356]\d": 48,
    r"sm_7[02]": 96,
    r"sm_75": 64,
    r"sm_8[07]": 163,
    r"sm_8[69]|sm_12[01][af]?": 99,
    r"sm_(?:90|10[013]|110)[af]?": 227,
    r"gfx60\d": 32,
    r"gfx950": 160,
    r"gfx[789]\w\w|gfx1[01]\w\w|gfx120\d": 64,
}

_SOFTWARE = {"llvmpipe|lavapipe": "llvmpipe", "swiftshader": "SwiftShader", r"basic render|^warp$": "WARP"}
_WRAPPER = re.compile(
    r"^(?:Microsoft Direct3D12|MTL\d+|Virtio-GPU Venus|zink Vulkan [\d.]+) ?\((.*?)\)(?: \(\w+\))?$"
)
_WORDS = "Ti Super Ada Blackwell Laptop Max-Q Server Quadro Titan Tegra PCIe Xp"
_SPELLINGS = {word.lower(): word for word in _WORDS.split()} | {"mobile": "Laptop", "maxq": "Max-Q"}
_NVIDIA_NOISE = re.compile("nvidia|geforce|tesla|gpu|with|design|edition|generation|workstation")
_GEFORCE = re.compile(r"(?:(RTX|GTX|GT) ?)?(\d{1,2}[1-9]0) ?(TI)? ?(SUPER)? ?(D\b)?(?: (.*))?")
_SOLD_IN_SEVERAL_SIZES = {"1060", "3050"}  # GeForce models whose driver name holds the memory size
_DATA_CENTRE = re.compile(r"(?:[ABHKLMPTV]|G[BH])\d{1,3}[A-Z]?")
_FAMILIES = {"P100", "V100", "V100S", "A100", "A800", "H100", "H800"}  # each sold in several forms


@dataclass(frozen=True)
class Card:
    vendor: str  # "software" for a driver that runs on the CPU
    name: str
    # False when the spelling fits several cards. `name` then keeps whatever tells them apart.
    resolved: bool = True


def resolve(spelling: str) -> Card:
    """The card that a spelling names: "NVIDIA GeForce RTX 2080 Ti" and "rtx2080ti" give the same."""
    text = " ".join(re.sub(r"\((?:R|TM)\)|[®™]", " ", spelling[:MAX_SPELLING_CHARS], flags=re.I).split())
    for pattern, name in _SOFTWARE.items():
        if re.search(pattern, text, re.I):
            return Card("software", name)
    if wrapped := _WRAPPER.match(text):
        text = wrapped[1]
    if apple := re.match(r"(?:Apple )?(M\d)(?: ?(Pro|Max|Ultra))?(?: \(.*\))?$", text, re.I):
        return Card("Apple", f"Apple {apple[1].upper()} {(apple[2] or '').title()}".strip())
    if adreno := re.search(r"Adreno ?([\w-]+)", text, re.I):
        return Card("Qualcomm", f"Adreno {adreno[1].upper()}")
    if re.search(r"\b(?:AMD|Radeon|Instinct)|^RX ?(?:\d|Vega)|^MI\d|^\d{4} ?XTX?\b", text, re.I):
        return _amd(text)
    if re.search(r"\b(?:Intel|Arc|Iris|UHD)\b", text, re.I):
        return _intel(text)
    return _nvidia(text) or Card("", text)


def architecture_of(spelling: str) -> str:
    """Such as sm_75 or gfx1151. Empty for a name that is new, or that fits several architectures."""
    card = resolve(spelling)
    if card.vendor == "AMD" and (chip := re.search(r"\((gfx\w+)\)", card.name)):
        return chip[1]
    rules = {"NVIDIA": _NVIDIA, "AMD": _AMD}.get(card.vendor, {})
    return next((arch for start, arch in rules.items() if re.match(rf"(?:{start})(?: |$)", card.name)), "")


def generation(architecture: str) -> str:
    """The vendor's name for an architecture, such as "Turing" for sm_75. Empty if there is none."""
    return next((word for pattern, word in _GENERATIONS.items() if re.fullmatch(pattern, architecture)), "")


def shared_bytes_of(architecture: str) -> int | None:
    """The most shared memory that a block may have. None for an architecture that is new."""
    sizes = (kib << 10 for pattern, kib in _SHARED_KIB.items() if re.fullmatch(pattern, architecture))
    return next(sizes, None)


def _nvidia(text: str) -> Card | None:
    named = re.search(r"\b(?:NVIDIA|GeForce|Tesla|Quadro|Titan|Tegra|RTX|GTX)", text, re.I)
    text, *mig = re.split(r" MIG ", re.sub(r"/PCIe?/SSE2|\(.*?\)", "", text), flags=re.I)
    text = re.sub(r"(\d) (GB)\b", r"\1\2", re.sub(r"(?<!max)[-_]", " ", text, flags=re.I), flags=re.I)
    text = re.sub(r"\b(RTX|GTX)(?=[A-Z]?\d)", r"\1 ", text, flags=re.I)
    words = [word.upper() for word in text.split() if not _NVIDIA_NOISE.fullmatch(word.lower())]
    if not words:
        return Card("NVIDIA", "NVIDIA GPU", resolved=False) if named else None
    if (geforce := _GEFORCE.fullmatch(" ".join(words))) and "ADA" not in words:
        words = _geforce(*geforce.groups(""))
    elif _DATA_CENTRE.fullmatch(words[0]):
        words = _data_centre(words)
    elif not named:
        return None
    name = " ".join(_SPELLINGS.get(word.lower(), word) for word in words)
    name += "".join(f" MIG {part.strip().lower()}" for part in mig)
    return Card("NVIDIA", name, resolved=words[0] not in _FAMILIES or any(map(_is_form, words)))


def _geforce(series: str, number: str, ti: str, super: str, d: str, rest: str) -> list[str]:
    series = series or ("RTX" if int(number) >= 2000 else "GTX")
    extras = [word for word in rest.split() if not _is_size(word) or number in _SOLD_IN_SEVERAL_SIZES]
    return [word for word in (series, number, ti, super, d, *extras) if word]


def _data_centre(words: list[str]) -> list[str]:
    model, *rest = words
    forms = [word for word in rest if _is_form(word)]
    if model in ("H100", "H800") and (forms == ["SXM5"] or ("HBM3" in rest and not forms)):
        forms = ["SXM"]  # the driver names this form by its memory alone
    sizes = [word for word in rest if _is_size(word) and model in _FAMILIES]
    others = [word for word in rest if not (_is_form(word) or _is_size(word) or word.startswith("HBM"))]
    return [model, *forms, *sizes, *others]


def _is_form(word: str) -> bool:
    return re.fullmatch(r"PCIE|SXM\d?|NVL", word) is not None


def _is_size(word: str) -> bool:
    return re.fullmatch(r"\d+GB", word) is not None


def _amd(text: str) -> Card:
    plain = re.split(r"[,(]", text)[0].upper()
    if models := re.findall(r"\b(MI\d+[A-Z]*)", plain):  # libdrm gives two cards of one chip the same name
        return Card("AMD", f"Instinct {' / '.join(models)}", resolved=len(models) == 1)
    if re.search(r"\bRX VEGA M\b", plain):
        return Card("AMD", "RX Vega M")
    if re.search(r"\bRX VEGA(?! ?\d)", plain):  # a Vega 56 or 64
        return Card("AMD", "RX Vega", resolved=False)
    if pro := re.search(r"RADEON (AI )?PRO ((?:WX |VEGA )?\w+)", plain):
        return Card("AMD", f"Radeon {pro[1] or ''}Pro {pro[2].replace('VEGA', 'Vega')}")
    if rx := re.search(
        r"(?:RX ?(VEGA ?\d*|\d{3,4}[MS]?)|\b(\d{4})(?= ?(?:XT|GRE))) ?(XTX|XT|GRE|2048SP)?\b", plain
    ):
        return Card("AMD", f"RX {(rx[1] or rx[2]).replace('VEGA', 'Vega')} {rx[3] or ''}".strip())
    if other := re.search(r"RADEON (\d{3,4}[MS]|VII|VEGA \d+|(?:R[579]|HD) \d\w+|R9 FURY)\b", plain):
        return Card("AMD", f"Radeon {other[1].replace('VEGA', 'Vega')}")
    chip = re.search(r"\b(gfx\d[0-9a-f]{2,3})\b", text, re.I)
    radv = re.search(r"RADV (\w+)", text)
    hint = chip[1].lower() if chip else radv[1] if radv else ""
    return Card("AMD", f"AMD Radeon Graphics ({hint})" if hint else "AMD Radeon Graphics", resolved=False)


def _intel(text: str) -> Card:
    chip = re.search(r"\(([A-Z]{3}[\w-]*(?: GT[\d.]+)?)\)", text)
    hint = f" ({chip[1]})" if chip else ""
    if arc := re.search(r"\bArc (Pro )?([A-Z]\d{2,3}[A-Z]?|\d{3}[VT])\b", text, re.I):
        return Card("Intel", f"Arc {(arc[1] or '').title()}{arc[2].upper()}")
    if numbered := re.search(r"\b(U?HD|Iris Plus|Iris Pro) (?:Graphics )?(P?\d{3,4})\b", text, re.I):
        line = numbered[1].title() if " " in numbered[1] else numbered[1].upper()
        return Card("Intel", f"{line} {numbered[2].upper()}")
    if re.search(r"\bIris Xe\b", text, re.I):
        return Card("Intel", f"Iris Xe{hint}", resolved=bool(hint))
    if centre := re.search(r"Data Center GPU (Max|Flex) (\d+)", text, re.I):
        return Card("Intel", f"Data Center GPU {centre[1].title()} {centre[2]}")
    return Card("Intel", f"Intel Graphics{hint}", resolved=False)


def cpu_name(spelling: str) -> str:
    text = re.sub(
        r"\((?:R|TM)\)|\bCPU\b|@.*|\d+-Core.*|\bProcessor\b|\bw(?:/|ith) .*", " ", spelling, flags=re.I
    )
    return " ".join([*text.split(), "CPU"])


def matching(query: str, recorded: Iterable[str]) -> list[str]:
    """The recorded cards that a query names: one card, or each variant of a family such as V100."""
    names = sorted(set(recorded))
    card = resolve(query)
    for spelling in (query, cpu_name(query), card.name, f"Radeon {query}"):
        exact = [name for name in names if _key(name) == _key(spelling)]
        if exact and (card.resolved or _key(spelling) != _key(card.name)):
            return exact
    if _key(query) == "cpu":
        return [name for name in names if name.endswith(" CPU")]
    if card.resolved:
        return []
    return [name for name in names if _words(card.name) <= _words(name)]


def may_be(device: Card, spelling: str) -> bool:
    """Whether a device, by the name that its driver reports, could be the card that someone says it is."""
    named = resolve(spelling)
    if device.resolved and device.vendor:
        return device.name == named.name
    if device.name.startswith(("Instinct", "RX Vega")):  # it is one of the few cards that share that name
        return named.vendor == "AMD" and architecture_of(named.name) == architecture_of(device.name)
    # An AMD chip may pose as another, so only NVIDIA's families rule a name out.
    in_family = device.name.partition(" ")[0] not in _FAMILIES or bool(matching(device.name, [named.name]))
    return in_family and (not device.vendor or named.vendor in (device.vendor, ""))


def nearest_names(query: str, recorded: Iterable[str], *, count: int = 3) -> list[str]:
    wanted = _key(resolve(query).name)
    names = sorted(set(recorded))
    return sorted(names, key=lambda name: -SequenceMatcher(None, wanted, _key(name)).ratio())[:count]


def _words(name: str) -> set[str]:
    return set(re.findall(r"\w+", name.lower()))


def _key(name: str) -> str:
    return "".join(re.findall(r"\w+", name.lower()))
