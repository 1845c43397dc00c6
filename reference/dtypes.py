"""The element types that an array can have.

NumPy has no bfloat16 or FP8, so those are stored and sent as unsigned integers that hold their bits.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class DType:
    name: str  # as a declaration spells it
    long_name: str  # as NumPy, ml_dtypes and PyTorch do
    storage: str  # the NumPy type that holds its bits
    largest: float
    digits: int = 0  # fraction bits; an integer type has none
    smallest: float = 1  # above zero, with subnormals
    # The 16 bits that fill an output before a kernel runs. In a float they make a NaN: a signalling one,
    # unlike any that arithmetic produces, except in e4m3, which has no other.
    poison: int = 0xFFA5

    @property
    def is_float(self) -> bool:
        return self.digits > 0

    @property
    def is_narrow(self) -> bool:
        """Whether it is a float with less precision than float32."""
        return 0 < self.digits < 23

    @property
    def ulp(self) -> float:
        """One unit in the last place, relative to the value."""
        return 2.0**-self.digits

    @property
    def lowest(self) -> float:
        if self.is_float:
            return -self.largest
        return int(np.iinfo(self.storage).min)

    @property
    def numpy(self) -> Any:
        if hasattr(np, self.long_name):
            return np.dtype(self.long_name)
        import ml_dtypes  # slow to import, and most workers never need it

        return np.dtype(getattr(ml_dtypes, self.long_name))

    def encode(self, values: Array) -> Array:
        """Round to nearest even, and return the bits as they are stored."""
        with np.errstate(over="ignore", invalid="ignore"):
            if self.is_float:
                values = np.asarray(values, np.float32)
            elif values.dtype.kind == "f":
                values = np.rint(values)
            return np.asarray(values, self.numpy).view(self.storage)

    def decode(self, stored: Array) -> Array:
        """The numbers that stored bits hold. A narrow float becomes float32."""
        if not self.is_narrow:
            return stored
        with np.errstate(invalid="ignore"):
            return np.asarray(stored.view(self.numpy).astype(np.float32))


def _integer(name: str, long_name: str) -> DType:
    return DType(name, long_name, long_name, int(np.iinfo(long_name).max))


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("f32", "float32", "float32", (2 - 2.0**-23) * 2.0**127, 23, 2.0**-149),
        DType("f16", "float16", "float16", 65504.0, 10, 2.0**-24),
        DType("bf16", "bfloat16", "uint16", (2 - 2.0**-7) * 2.0**127, 7, 2.0**-133),
        DType("e4m3", "float8_e4m3fn", "uint8", 448.0, 3, 2.0**-9, poison=0xFFFF),
        DType("e5m2", "float8_e5m2", "uint8", 57344.0, 2, 2.0**-16, poison=0xFDFD),
        *(_integer(f"i{bits}", f"int{bits}") for bits in (8, 16, 32, 64)),
        *(_integer(f"u{bits}", f"uint{bits}") for bits in (8, 16, 32, 64)),
        DType("bool", "bool", "uint8", 1),
    )
}
F32 = DTYPES["f32"]
FLOAT_DTYPES = tuple(name for name, dtype in DTYPES.items() if dtype.is_float)

SPELLINGS = DTYPES | {dtype.long_name: dtype for dtype in DTYPES.values()}
SPELLINGS |= {"fp32": F32, "fp16": DTYPES["f16"], "half": DTYPES["f16"], "float8_e4m3": DTYPES["e4m3"]}


def dtype_named(spelling: object) -> DType | None:
    """From a name in any letter case, or from a dtype of NumPy or PyTorch."""
    name = getattr(spelling, "__name__", None) or str(spelling)
    return SPELLINGS.get(name.lower().removeprefix("torch."))
