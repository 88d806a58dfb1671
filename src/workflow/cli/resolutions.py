"""The file that `resolve --from` takes: the results of a reconciliation, all checked before any is applied."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workflow.cli.tasks import find_operation
from workflow.cli.terminal import counted, one_line
from workflow.core.codes import Verdict
from workflow.core.errors import DecisionRefused, InputError
from workflow.core.operations import Operation, OperationStatus
from workflow.core.text import is_name, loads
from workflow.engine.operator import Operator
from workflow.runtime.usercode import result_json
from workflow.store.decisions import _check_resolvable

_OUTCOMES = (Verdict.APPLIED, Verdict.NOT_APPLIED, Verdict.FAILED)
# Enough to see the pattern, and few enough to stay on the screen.
_PROBLEMS_SHOWN = 20


@dataclass(frozen=True, slots=True)
class Resolution:
    operation_id: str
    verdict: Verdict
    result: Any = None
    reason: str | None = None


def read_resolutions(path: Path, operator: Operator) -> tuple[list[Resolution], int]:
    """Those still to be applied, and how many the log already agrees with, so that a file can be given twice."""
    pending, settled, problems = [], 0, []
    lines: dict[str, int] = {}
    for line, record in _records(path):
        try:
            resolution = _parse(record)
            if (first := lines.setdefault(resolution.operation_id, line)) != line:
                raise ValueError(f"{resolution.operation_id} is on line {first} too. Keep one of them.")
            if _is_pending(resolution, operator):
                pending.append(resolution)
            else:
                settled += 1
        except (ValueError, DecisionRefused) as error:
            problems.append(one_line(f"  line {line}: {error}"))
    if problems:
        more = ["  ..."] if len(problems) > _PROBLEMS_SHOWN else []
        heading = f"{path} has {counted(len(problems), 'problem')}. Nothing was changed."
        raise InputError("\n".join([heading, *problems[:_PROBLEMS_SHOWN], *more]))
    if not lines:
        raise InputError(f"{path} has no rows. Give each an operation_id and an outcome.")
    return pending, settled


def check_one(resolution: Resolution, operator: Operator) -> None:
    """Raises what `resolve` would refuse."""
    _check_resolvable(_operation(resolution, operator), resolution.verdict, operator.open().clock.now())


def _operation(resolution: Resolution, operator: Operator) -> Operation:
    operation = find_operation(operator, resolution.operation_id) if is_name(resolution.operation_id) else None
    if operation is None:
        raise InputError(f"There is no operation {resolution.operation_id}. See: workflow list --unknown")
    return operation


def _is_pending(resolution: Resolution, operator: Operator) -> bool:
    operation = _operation(resolution, operator)
    if resolution.verdict is Verdict.APPLIED and operation.status is OperationStatus.SUCCEEDED:
        return False
    verdict = operation.verdicts.get(operation.attempt)
    if operation.status is OperationStatus.FAILED and verdict is resolution.verdict:
        return False
    if operation.unsettled and resolution.verdict is not Verdict.APPLIED and operation.verdicts:
        # What was found before that attempt says nothing about it, and believing it could repeat the effect.
        raise DecisionRefused(
            f"Operation {operation.id} was resolved before and has been attempted again since, so this row may be "
            f"out of date. Check again, then resolve it by itself: workflow resolve {operation.id}"
        )
    _check_resolvable(operation, resolution.verdict, operator.open().clock.now())
    return True


def _records(path: Path) -> Iterator[tuple[int, str | dict[str, Any]]]:
    """A JSON line is left as text, and a CSV row is a dict of text."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as JSON Lines or as CSV in UTF-8.") from None
    if path.suffix.lower() != ".csv":
        yield from ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        return
    reader = csv.DictReader(io.StringIO(text), strict=True)
    try:
        reader.fieldnames = names = [name.strip().lower() for name in reader.fieldnames or ()]
        if not {"operation_id", "outcome"} <= set(names) or len(set(names)) < len(names):
            raise InputError(f"{path} must start with the header operation_id,outcome,result and name no column twice.")
        yield from ((reader.line_num, row) for row in reader if any(row.values()))
    except csv.Error as error:
        raise InputError(
            f"{path} is not CSV after line {reader.line_num}: {error}. Fix it, or use JSON Lines."
        ) from None


def _parse(record: str | dict[str, Any]) -> Resolution:
    fields = _json(record, "It") if isinstance(record, str) else _from_cells(record)
    if not isinstance(fields, dict) or not isinstance(operation_id := fields.get("operation_id"), str):
        raise ValueError('It has no operation_id. Write {"operation_id": "op_...", "outcome": "applied", "result": {}}')
    outcome, reason = (
        str(fields.get("outcome")).strip().lower().replace("-", "_").replace(" ", "_"),
        fields.get("reason"),
    )
    if outcome not in _OUTCOMES:
        raise ValueError(f"The outcome must be one of: {', '.join(_OUTCOMES)}.")
    if outcome == Verdict.APPLIED and "result" not in fields:
        raise ValueError("An applied operation needs a result for the model. Give one, if only {}.")
    if outcome != Verdict.APPLIED and fields.get("result") is not None:
        raise ValueError(f"It has a result, but its outcome is {outcome}. Remove the result, or say applied.")
    if result_json(fields.get("result"))[1]:
        raise ValueError("The result is too large or too deeply nested to be stored. Shorten it.")
    if not isinstance(reason, str | None):
        raise ValueError("The reason must be text.")
    return Resolution(operation_id.strip(), Verdict(outcome), fields.get("result"), reason)


def _from_cells(row: dict[str, Any]) -> dict[str, Any]:
    if None in row:
        raise ValueError("It has more cells than the header. Put a result that has commas in quotes.")
    fields = {name: cell for name, cell in row.items() if cell and cell.strip()}
    return fields | ({"result": _json(fields["result"], "The result")} if "result" in fields else {})


def _json(text: str, what: str) -> Any:
    try:
        return loads(text)
    except ValueError as error:
        raise ValueError(f"{what} is not JSON: {getattr(error, 'msg', error)}.") from None
