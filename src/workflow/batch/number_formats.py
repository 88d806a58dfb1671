"""An xlsx number as text: what was typed into the cell, as nearly as its value and its format tell.

| Format | Text |
|---|---|
| General, currency, thousands | the plain number: `1234.5` |
| `00000`, `0.00` | padded as shown, but never rounded: `00007`, `12.50` |
| percent | `15%` |
| date, time | `2025-03-04`, `2025-03-04 09:30:00`, `09:30:00` |
| a pattern such as `000-0000` or `"A"000` | refused: the number alone is not what the user sees |
"""

import re
from datetime import datetime, time, timedelta
from decimal import Decimal

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

# Excel keeps this many significant digits, and turns the rest of a long id into zeros.
EXACT_DIGITS = 15

_PADDED = re.compile(r"(0+)(?:\.(0+))?(?:_.| )?")
_DECORATION = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].')


def number_text(stored: str, number_format: str, epoch: datetime) -> str:
    """Raises ValueError, with the cause and the fix, if no text is sure to be right."""
    value = float(stored)
    if not abs(value) < 10**EXACT_DIGITS:
        raise ValueError(
            f"has more than {EXACT_DIGITS} digits, so a spreadsheet may have rounded it. "
            "Format the column as Text and enter the original values again."
        )
    number = Decimal(f"{value:.{EXACT_DIGITS}g}")
    if number_format == "General":
        return f"{number:f}"
    if is_date_format(number_format):
        try:
            return moment_text(from_excel(value, epoch, timedelta=is_timedelta_format(number_format)))
        except (OverflowError, ValueError):
            raise ValueError("is formatted as a date, but is not one. Correct its format.") from None
    section = number_format.split(";")[0]
    if padded := _PADDED.fullmatch(section):
        whole, _, fraction = f"{abs(number):f}".partition(".")
        fraction = fraction.ljust(len(padded[2] or ""), "0")
        return ("-" if number < 0 else "") + whole.zfill(len(padded[1])) + (f".{fraction}" if fraction else "")
    digits = _DECORATION.sub("", section)
    if "%" in digits:
        return f"{number.scaleb(2):f}%"
    if digits.partition(".")[0].count("0") > 1:
        raise ValueError(f"holds {number:f} but shows it as {number_format!r}. Enter it as text, as it should be read.")
    return f"{number:f}"


def moment_text(moment: object) -> str:
    if isinstance(moment, datetime) and moment.time() == time():
        return moment.date().isoformat()
    if isinstance(moment, timedelta):
        minutes, seconds = divmod(round(abs(moment.total_seconds())), 60)
        return f"{'-' if moment < timedelta() else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(moment)
