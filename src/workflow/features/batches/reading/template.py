"""A task's input, made from a row's columns."""

import re
from collections.abc import Mapping

from workflow.common.errors import InputError
from workflow.features.batches.reading.cells import GARBLED, as_text, clean, column_name, quoted

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")


class Template:
    """Text such as `Refund {order_id}`.

    All that stands between the braces is a column's name, under the header rule, so `{Order ID}` works too. There
    is no attribute access, indexing or format spec. `{{` and `}}` are literal braces. Braces in a cell are just text.
    `{subject|}` may be empty, and `{subject|none}` is then given as "none".
    """

    def __init__(self, text: str) -> None:
        if GARBLED.search(text):
            raise InputError("The template holds garbled text. Type it again in a terminal that uses UTF-8.")
        self.columns: list[str] = []
        self._literals = [""]
        self._defaults: list[str | None] = []
        for index, part in enumerate(_BRACES.split(clean(text))):
            if index % 2 == 0:
                self._literals[-1] += part
            elif part in ("{{", "}}"):
                self._literals[-1] += part[0]
            elif name := column_name(part[1:-1].partition("|")[0]):
                self.columns.append(name)
                self._defaults.append(part[1:-1].partition("|")[2] if "|" in part else None)
                self._literals.append("")
            else:
                raise InputError(
                    f"The template has a stray {quoted(part)}. Write a column as {{name}}, and a brace as {{{{ or }}}}."
                )
        if not self.columns:
            raise InputError("The template names no column, so every task would be the same. Add one: {order_id}.")

    @property
    def required(self) -> list[str]:
        return [name for name, default in zip(self.columns, self._defaults, strict=True) if default is None]

    def render(self, values: Mapping[str, object]) -> str:
        """`values` must hold each of `required`."""
        cells = [as_text(values.get(*field)) for field in zip(self.columns, self._defaults, strict=True)]
        return "".join(literal + cell for literal, cell in zip(self._literals, [*cells, ""], strict=True)).strip()
