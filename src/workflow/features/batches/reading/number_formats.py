"""A workbook's number as text: as it is stored, and as its format shows it.

| Format | Text, where the two agree |
|---|---|
| General, currency, thousands | the plain number: `1234.5` |
| `00000`, `0.00` | padded as shown: `00007`, `12.50` |
| percent | `15%` |
| date, time | `2025-03-04`, `2025-03-04 09:30:00`, `09:30:00` |
| scientific, fraction | the plain number |

They differ where the format rounds the number, scales it, or adds anything but a currency or a sign.
"""

import operator
import re
from datetime import datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from typing import NamedTuple

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

# Excel keeps this many significant digits, and turns the rest of a long id into zeros.
EXACT_DIGITS = 15

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|General|E[+-]|.', re.IGNORECASE)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?[0-9]+(?:\.[0-9]+)?)\]")
_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
_PADDED = re.compile(r"(0+)(?:\.(0+))?(?:_.| )?")
_DIGITS = ("0", "#", "?")
_NAMED_CURRENCY = re.compile(r"\[\$([^\]-]+)")
# Any other letters count as an addition, since "INV" has the shape of a currency's code.
_CURRENCY = re.compile(
    r"[A-Z]{0,2}\$|[¢-¥֏؋৳฿៛\u20a0-\u20c0﷼＄￠￡￥￦元円]|\bkr\b\.?|\b(zł|Kč|Ft|lei|"
    r"USD|EUR|GBP|CHF|JPY|CNY|RMB|CAD|AUD|NZD|HKD|SGD|INR|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|AED|KRW)\b"
)
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


class Number(NamedTuple):
    """The texts of one cell."""

    exact: str  # with every stored digit. Rows' ids are made from it, so it must never change.
    stored: str  # without the noise of binary arithmetic
    shown: str
    has_additions: bool = False  # what is shown is more than a rounding


class _Section(NamedTuple):
    """The part of a format that serves some numbers, such as the negative ones."""

    condition: tuple[str, Decimal] | None
    before: str
    whole: list[str]  # the digits' places before the point, and any text between them
    fraction: str  # those after the point
    after: str
    power: int  # of ten, by which the number is multiplied
    is_general: bool  # it shows the number's own digits


def read_number(stored: str, number_format: str, epoch: datetime) -> Number:
    """The texts of a stored number. Raises ValueError, with the cause and the fix, if none is sure to be right."""
    value = float(stored)
    if not abs(value) < 10**EXACT_DIGITS:
        raise ValueError(
            f"has more than {EXACT_DIGITS} digits, so a spreadsheet may have rounded it. "
            "Format the column as Text and enter the original values again."
        )
    if not (sections := _sections(number_format)):
        try:
            text = moment_text(from_excel(value, epoch, timedelta=is_timedelta_format(number_format)))
        except (OverflowError, ValueError):
            raise ValueError("is formatted as a date, but is not one. Correct its format.") from None
        return Number(text, text, text)
    exact = Decimal(f"{value:.{EXACT_DIGITS}g}")
    number = _without_noise(exact)
    section = _section_for(number, sections)
    rounded = number
    if not section.is_general:
        rounded = number.quantize(Decimal(1).scaleb(-len(section.fraction) - section.power), context=_ROUNDING)
    texts = [_plain(each, number_format) for each in (exact, number, Decimal(f"{float(rounded) + 0:.15g}"))]
    is_padded = bool(_PADDED.fullmatch(number_format.partition(";")[0]))
    if not _adds_to(number, section, is_first=section is sections[0], is_padded=is_padded):
        return Number(texts[0], texts[1], texts[1] if rounded == number else texts[2])
    sign = "-" if rounded < 0 and (section is sections[0] or section.condition) else ""
    return Number(texts[0], texts[1], (sign + _laid_out(abs(rounded), section)).strip(), has_additions=True)


def currency_of(number_format: str) -> str:
    if named := _NAMED_CURRENCY.search(number_format):
        return named[1].strip()
    found = (_CURRENCY.search(f"{each.before} {each.after}") for each in _sections(number_format))
    return next((each[0] for each in found if each), "")


def moment_text(moment: object) -> str:
    if isinstance(moment, datetime) and moment.time() == time():
        return moment.date().isoformat()
    if isinstance(moment, timedelta):
        minutes, seconds = divmod(round(abs(moment.total_seconds())), 60)
        return f"{'-' if moment < timedelta() else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(moment)


def _without_noise(number: Decimal) -> Decimal:
    """0.1 for the 0.0999999999999943 that 100.1 - 100 leaves. Noise fills every digit, and is under a billionth."""
    if len(number.as_tuple().digits) < EXACT_DIGITS - 3:
        return number
    short = round(number, 6).normalize() + 0
    return short if abs(number - short) < (1e-9 if short else 1e-12) else number


def _plain(number: Decimal, number_format: str) -> str:
    if padded := _PADDED.fullmatch(number_format.partition(";")[0]):
        whole, _, fraction = f"{abs(number):f}".partition(".")
        fraction = fraction.ljust(len(padded[2] or ""), "0")
        return ("-" if number < 0 else "") + whole.zfill(len(padded[1])) + (f".{fraction}" if fraction else "")
    return f"{number.scaleb(2):f}%" if _sections(number_format)[0].power == 2 else f"{number:f}"


@lru_cache(maxsize=1024)
def _sections(number_format: str) -> list[_Section]:
    """The format's sections for numbers. A format for dates has none."""
    if is_date_format(number_format):
        return []
    parts: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format or "General"):
        parts.append([]) if token == ";" else parts[-1].append(token)
    return [_section(tokens) for place, tokens in enumerate(parts[:3]) if not (place and "@" in tokens)]


def _section(tokens: list[str]) -> _Section:
    condition = next(((each[1], Decimal(each[2])) for each in map(_CONDITION.fullmatch, tokens) if each), None)
    general = [at for at, token in enumerate(tokens) if token.lower() in ("general", "@", "e+", "e-", "/")]
    places = [at for at, token in enumerate(tokens) if token in (*_DIGITS, ".") or at in general]
    if "/" in tokens:  # a fraction's denominator may be spelled out
        places += [at for at, token in enumerate(tokens) if token.isdecimal()]
    start, end = min(places, default=len(tokens)), max(places, default=len(tokens)) + 1
    thousands = len(tokens[end:]) - len("".join(each[0] for each in tokens[end:]).lstrip(","))
    point = tokens.index(".") if "." in tokens else end
    return _Section(
        condition,
        before="".join(map(_literal, tokens[:start])),
        whole=[each if each in _DIGITS else f"'{_literal(each)}" for each in tokens[start:point] if each != ","],
        fraction="".join(each for each in tokens[point:end] if each in _DIGITS),
        after="".join(map(_literal, tokens[end + thousands :])),
        power=2 * tokens.count("%") - 3 * thousands,
        is_general=bool(general),
    )


def _literal(token: str) -> str:
    """The text that a token shows. Colours, padding and a currency in brackets have none that counts."""
    return "" if token[0] in "[_*" else token.strip('"') if token[0] == '"' else token[-1]


def _section_for(number: Decimal, sections: list[_Section]) -> _Section:
    if any(each.condition for each in sections):
        for each in sections:
            if not each.condition or _COMPARE.get(each.condition[0], operator.ne)(number, each.condition[1]):
                return each
    place = 1 if number < 0 else 2 if number == 0 else 0
    return sections[place if place < len(sections) else 0]


def _adds_to(number: Decimal, section: _Section, *, is_first: bool, is_padded: bool) -> bool:
    """Whether the section shows more than the number, its sign and its currency, or something else in its place."""
    around = _CURRENCY.sub("", f"{section.before} {section.after}").replace("%", "", section.power == 2)
    signs = "+" if is_first or number > 0 else "+-\u2212\u2013\u2014()△▲"
    if "".join(around.split()).strip(signs) or section.power not in (0, 2):
        return True
    if section.is_general or not number:
        return False
    has_digits = bool(section.whole or section.fraction)
    has_zeros = section.whole.count("0") > len(str(int(abs(number).scaleb(section.power)))) and not is_padded
    return not has_digits or has_zeros or any(each[1:].strip(" '\xa0\u202f") for each in section.whole)


def _laid_out(number: Decimal, section: _Section) -> str:
    """The section's text, with the number's digits in their places."""
    if section.is_general:
        return f"{section.before}{number:f}{section.after}"
    whole, _, fraction = f"{number.scaleb(section.power):f}".partition(".")
    digits, laid = list(whole.lstrip("0")), []
    for place in reversed(section.whole):
        laid.append(place[1:] if place not in _DIGITS else digits.pop() if digits else "0" * (place == "0"))
    fraction = fraction.rstrip("0").ljust(section.fraction.count("0"), "0")
    text = "".join([*digits, *reversed(laid)]) + (f".{fraction}" if fraction else "")
    return section.before + (text if section.whole or section.fraction else "") + section.after
