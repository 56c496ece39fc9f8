"""Sizes as people type and read them."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

_PREFIXES = "kmgt"
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate(_PREFIXES, start=1)
    for suffix, base in [("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000)]
}
_NUMBER = r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})"
_SIZE = re.compile(_NUMBER + r"\s*(%|[a-z]*)", re.ASCII)
_TOKENS = re.compile(_NUMBER + r"\s*+(k|m|e\d|)\s*+(?:tokens)?", re.ASCII)
_POWERS_OF_TEN = {"": 0, "k": 3, "m": 6} | {f"e{power}": power for power in range(10)}
_MAX_BYTES = 2**63 - 1


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a share of a total that is known later."""

    amount: Fraction
    is_share: bool = False

    @classmethod
    def parse(cls, text_or_int: str | int, allows_share: bool = True) -> Self:
        """Reads `24GiB`, `24 GB`, `1.5g`, `50%` or plain bytes, in either case.

        `GB` is 1000**3 bytes. `GiB`, `Gi` and a bare `g` are 1024**3, as `g` is in Docker.
        """
        match = _SIZE.fullmatch(str(text_or_int).strip().lower())
        last_example = "50%" if allows_share else "1TiB"
        if match is None or not (match[2] in _UNITS or (match[2] == "%" and allows_share)):
            raise ValueError(
                f"{text_or_int!r} is not a size: write one like 24GiB, 24GB, 512MiB or "
                + last_example
            )
        number, unit = Fraction(match[1]), match[2]
        if unit == "%":
            if number > 100:
                raise ValueError(f"{text_or_int!r} is more than 100%")
            return cls(number / 100, is_share=True)
        if _UNITS[unit] == 1 and number.denominator != 1:
            raise ValueError(
                f"{text_or_int!r} is not a whole number of bytes: add a unit, as in 1.5GiB or "
                + last_example
            )
        if number * _UNITS[unit] > _MAX_BYTES:
            raise ValueError(f"{text_or_int!r} is too large for a size")
        return cls(number * _UNITS[unit])

    def bytes(self, of_total: int) -> int:
        """The size in bytes, rounded down. A percentage is taken of `of_total`."""
        return int(self.amount * of_total if self.is_share else self.amount)


def parse_bytes(text_or_int: str | int) -> int:
    """Reads a size, but refuses a percentage."""
    return Size.parse(text_or_int, allows_share=False).bytes(of_total=0)


def format_size(n: int) -> str:
    """A text like `512 B`, `24 GiB` or `1.25 GiB`, which `Size.parse` reads back."""
    amount, unit = float(n), "B"
    for prefix in _PREFIXES.upper():
        if round(abs(amount), 2) < 1024:
            break
        amount, unit = amount / 1024, f"{prefix}iB"
    return f"{amount:.2f}".rstrip("0").rstrip(".") + f" {unit}"


def parse_tokens(text: str) -> int | None:
    """Reads `500k`, `1.5M`, `1e6` or `4096`, in either case. Anything else gives None."""
    if (match := _TOKENS.fullmatch(text.strip().lower().replace("_", ""))) is None:
        return None
    return int(Fraction(match[1]) * 10 ** _POWERS_OF_TEN[match[2]])


def format_tokens(n: int) -> str:
    """A text like `512`, `500k` or `1.25M`, to three digits, which `parse_tokens` reads back."""
    rounded = float(f"{n:.3g}")
    for unit, scale in [("M", 10**6), ("k", 10**3)]:
        if rounded >= scale:
            return f"{rounded / scale:f}".rstrip("0").rstrip(".") + unit
    return str(n)


def cdiv(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return -(-dividend // divisor)
