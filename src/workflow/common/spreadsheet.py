"""The one spelling of a header, and CSV cells that a spreadsheet shows and never runs."""

import re
import unicodedata

from workflow.common.text import dumps, printable

# Spreadsheets skip leading blanks, and East Asian editions take the full-width signs too.
_FORMULA = re.compile(r"[\t\n]|[\s\ufeff\u200b]*[=+\-@＝＋－＠]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def folded_name(name: str) -> str:
    """`Order ID`, `order-id` and `ORDER_ID` are all `order_id`."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).lower())


def csv_cell(value: object) -> str:
    """The text to hand to a CSV writer.

    None is empty, a string is itself, and anything else is compact JSON. Line breaks become line feeds, and other
    control characters are spelled out. Text that could start a formula gains a leading apostrophe; a plain negative
    number does not.
    """
    if value is None:
        return ""
    text = printable((value if isinstance(value, str) else dumps(value)).replace("\r\n", "\n"))
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
