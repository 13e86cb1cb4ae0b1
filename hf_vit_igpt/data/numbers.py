"""Numbers as tables spell them: with a decimal point or comma, thousands separators, and perhaps a unit."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..models.errors import InputError
from .labels import is_blank, tidy_name

DECIMAL_MARKS = (".", ",")
_MISSING = frozenset(("na", "n/a", "n.a.", "none", "-", "\N{EN DASH}", "\N{EM DASH}", "?"))
_CELL = re.compile(
    r"(?P<sign>[-+]?) ?(?P<currency>[$€£¥₹]?) ?(?P<inner_sign>-?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?\.?)(?P<exponent>[eE][-+]?[0-9]+)?"
    r" ?(?P<unit>(?:[^\W\d_]|[%‰°$€£¥₹])(?:[^\W\d_]|[/^.])*[23]?)?"
)
_DIGITS = {
    ".": re.compile(r"([0-9]*|[1-9][0-9]{0,2}([,' ][0-9]{3})+|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3})(\.[0-9]*)?"),
    ",": re.compile(r"([0-9]*|[1-9][0-9]{0,2}([.' ][0-9]{3})+)(,[0-9]+)?"),
}


class AmbiguousNumberError(InputError):
    """A column such as 1,250 and 2,500 has other values with a decimal comma than with a decimal point."""


@dataclass(frozen=True, kw_only=True)
class _Spelling:
    sign: str
    digits: str  # with their separators
    exponent: str
    unit: str

    def to_float(self, decimal_mark: str) -> float | None:
        """None if the separators do not fit that decimal mark."""
        if not _DIGITS[decimal_mark].fullmatch(self.digits):
            return None
        plain = re.sub(f"[^0-9{decimal_mark}]", "", self.digits).replace(",", ".")
        return float(self.sign + plain + self.exponent)


def is_missing(cell: Any) -> bool:
    return is_blank(cell) or (isinstance(cell, str) and tidy_name(cell).lower() in _MISSING)


def _parse(cell: Any) -> _Spelling | None:
    text = tidy_name(unicodedata.normalize("NFKC", str(cell)))
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    match = _CELL.fullmatch(text)
    if match is None or (match["sign"] and match["inner_sign"]):
        return None
    return _Spelling(
        sign=match["sign"] + match["inner_sign"],
        digits=match["digits"],
        exponent=match["exponent"] or "",
        unit=match["currency"] + (match["unit"] or ""),
    )


def holds_numbers(cells: Sequence[Any]) -> bool:
    """Whether most of the filled cells are numbers. The others are then mistakes, which reading reports."""
    spellings = [_parse(cell) for cell in cells if not is_missing(cell)]
    numbers = [each for each in spellings if each and any(each.to_float(mark) is not None for mark in DECIMAL_MARKS)]
    return 2 * len(numbers) > len(spellings)


def _check_one_unit(spellings: dict[int, _Spelling], describe: Callable[[int], str]) -> None:
    first_rows: dict[str, int] = {}
    for row, spelling in spellings.items():
        first_rows.setdefault(spelling.unit, row)
    if len(first_rows) > 1:
        first, second, *_ = first_rows.values()
        raise InputError(f"{describe(second)} has another unit than {describe(first)}; give the column one unit")


def _find_decimal_mark(
    spellings: dict[int, _Spelling], describe: Callable[[int], str], usual_mark: str | None
) -> str | None:
    """The mark that the cells allow. None if the cells without an answer could have either."""
    first_rows: dict[str, int] = {}  # for each mark, the first cell that only this mark can read
    ambiguous_rows = []
    for row, spelling in spellings.items():
        values = {mark: spelling.to_float(mark) for mark in DECIMAL_MARKS}
        fitting = [mark for mark, value in values.items() if value is not None]
        if len(fitting) == 1:
            first_rows.setdefault(fitting[0], row)
        elif values["."] != values[","]:
            ambiguous_rows.append(row)
    if len(first_rows) == 2:
        raise InputError(
            f"{describe(first_rows[','])} has a decimal comma, but {describe(first_rows['.'])} a decimal point; "
            "give the column one of the two"
        )
    if first_rows:
        return next(iter(first_rows))
    for row in ambiguous_rows:
        if usual_mark is None or usual_mark not in spellings[row].digits:
            raise AmbiguousNumberError(
                f"{describe(row)} may have a decimal mark or a thousands separator; give the decimal mark with "
                "decimal_mark"
            )
    return usual_mark


def read_numbers(
    cells: Sequence[Any], describe: Callable[[int], str], decimal_mark: str | None, usual_mark: str | None = "."
) -> list[float | None]:
    """One column's values, with None for a cell that is no finite number. `describe` names a row's cell.

    The whole column decides whether a comma is a decimal mark, unless the user gave `decimal_mark`. Where it could be
    either, as in 1.250 or 1,250, only the source's `usual_mark` is taken for one.
    """
    spellings = {}
    for row, cell in enumerate(cells):
        if isinstance(cell, str) and (spelling := _parse(cell)):
            spellings[row] = spelling
    _check_one_unit(spellings, describe)
    mark = decimal_mark or _find_decimal_mark(spellings, describe, usual_mark) or "."

    values = []
    for row, cell in enumerate(cells):
        value = None
        if row in spellings:
            value = spellings[row].to_float(mark)
        elif hasattr(cell, "__float__"):
            value = float(cell)
        values.append(value if value is not None and math.isfinite(value) else None)
    return values
