"""An xlsx number as text, to the decimal places that the sheet shows.

| Format | Text |
|---|---|
| General, currency, thousands | the plain number: `1234.5`, and `16.99` for 16.9915 shown as $16.99 |
| `00000`, `0.00` | padded as shown: `00007`, `12.50` |
| percent | `15%` |
| date, time | `2025-03-04`, `2025-03-04 09:30:00`, `09:30:00` |
| a pattern such as `000-0000` or `"A"000` | refused: the number alone is not what the user sees |
"""

import re
import unicodedata
from datetime import datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

# Excel keeps this many significant digits, and turns the rest of a long id into zeros.
EXACT_DIGITS = 15

_PADDED = re.compile(r"(0+)(?:\.(0+))?(?:_.| )?")
_DECORATION = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].')
_PLACES = re.compile(r"[0#?,]*[0#?](?:\.([0#?]*))?")
# A format that scales its number, or whose sections have conditions, does not simply round.
_NOT_ROUNDING = re.compile(r"[0#?],(?![0#?])|[Ee][+-]|/|General|@")
_NAMED_CURRENCY = re.compile(r"\[\$([^\]-]+)")
_CURRENCY_CODE = re.compile(r'" ?([A-Z]{3}|kr\.?|zł|Kč|Ft|元|円) ?"')
_ROUNDING = Context(prec=64, rounding=ROUND_HALF_UP)


def currency_of(number_format: str) -> str:
    if named := _NAMED_CURRENCY.search(number_format) or _CURRENCY_CODE.search(number_format):
        return named[1].strip()
    section = re.sub(r'\[[^\]]*\]|_.|["\\]', "", number_format.split(";")[0])
    sign = next((each for each in section if unicodedata.category(each) == "Sc"), None)
    return marked[0] if sign and (marked := re.search(f"[A-Z]*{re.escape(sign)}", section)) else ""


def as_shown(stored: str, number_format: str) -> str:
    """The stored number, rounded as its format rounds it."""
    sections = _DECORATION.sub("", number_format).split(";")
    section = sections[1] if stored.startswith("-") and len(sections) > 1 else sections[0]
    places = _PLACES.search(section)
    if not places or _NOT_ROUNDING.search(section) or re.search(r"\[[<>=]", number_format):
        return stored
    if is_date_format(number_format):
        return stored
    unit = Decimal(1).scaleb(-len(places[1] or "") - 2 * section.count("%"))
    return str(Decimal(f"{float(stored):.{EXACT_DIGITS}g}").quantize(unit, context=_ROUNDING) + 0)


def number_text(stored: str, number_format: str, epoch: datetime) -> str:
    """Rounds nothing. Raises ValueError, with the cause and the fix, if no text is sure to be right."""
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
