"""The file that `resolve --from` takes: the results of a reconciliation, all checked before any is applied."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workflow.cli import hints
from workflow.cli.tasks import find_operation, unknown_of
from workflow.cli.terminal import counted, one_line
from workflow.common.codes import Verdict
from workflow.common.errors import DecisionRefused, InputError, NotFound
from workflow.common.text import is_name, loads
from workflow.engine.operator import Operator
from workflow.features.batches.reading.cells import BadLine, column_name
from workflow.features.batches.reading.files import JSON_SUFFIXES, MAX_PROBLEMS_SHOWN, read_records
from workflow.ledger.operation import OperationStatus
from workflow.ledger.results import result_json
from workflow.loop.task import Task

_COLUMNS = ["operation_id", "outcome"]
_OUTCOMES = (Verdict.APPLIED, Verdict.NOT_APPLIED, Verdict.FAILED)


@dataclass(frozen=True, slots=True)
class Resolution:
    """A verdict on one operation, from the command's options or from a row of its file."""

    operation_id: str
    verdict: Verdict
    result: Any = None
    reason: str | None = None
    attempt: int | None = None

    def apply(self, operator: Operator, *, by: str | None, reason: str | None, dry_run: bool = False) -> Task:
        verdict: dict[str, Any] = {self.verdict.value: self.result if self.verdict is Verdict.APPLIED else True}
        signed: dict[str, Any] = {"by": by, "reason": self.reason or reason}
        try:
            return operator.resolve(self.operation_id, **verdict, **signed, attempt=self.attempt, dry_run=dry_run)
        except NotFound as error:
            raise _named_a_task(self.operation_id, operator) or error from None


def read_resolutions(
    path: Path, operator: Operator, *, by: str | None, reason: str | None
) -> tuple[list[Resolution], int]:
    """The rows still to be applied, each of which has passed its dry run, and how many the log already agrees with.

    Those are no error, so that a file can be given twice. Raises InputError, which lists the rows with a problem.
    """
    pending, settled, problems = [], 0, []
    lines: dict[str, int] = {}
    for record in read_records(path, _COLUMNS, used=[*_COLUMNS, "result", "reason", "attempts"]):
        if isinstance(record, BadLine):
            problems.append(one_line(f"  {record}"))
            continue
        line = record.line
        try:
            resolution = _parse(record.values, from_cells=path.suffix.lower() not in JSON_SUFFIXES)
            if (first := lines.setdefault(resolution.operation_id, line)) != line:
                raise ValueError(f"{resolution.operation_id} is on line {first} too. Keep one of them.")
            if _is_settled_so(resolution, operator):
                settled += 1
            else:
                resolution.apply(operator, by=by, reason=reason, dry_run=True)
                pending.append(resolution)
        except (InputError, NotFound, DecisionRefused) as error:
            problems.append(one_line(hints.render(f"  line {line}:", *error.parts)))
        except ValueError as error:
            problems.append(one_line(f"  line {line}: {error}"))
    if problems:
        more = ["  ..."] if len(problems) > MAX_PROBLEMS_SHOWN else []
        heading = f"{path} has {counted(len(problems), 'problem')}. Nothing was changed."
        raise InputError("\n".join([heading, *problems[:MAX_PROBLEMS_SHOWN], *more]))
    if not lines:
        raise InputError(f"{path} has no rows. Give each an operation_id and an outcome.")
    return pending, settled


def _named_a_task(id: str, operator: Operator) -> InputError | None:
    """The error for an id that is a task's, where an operation's is needed."""
    try:
        unknown = unknown_of(operator, operator.get(id))
    except NotFound:
        return None
    advice = f"Give its operation: {', '.join(unknown)}" if unknown else "It has no unknown outcome to resolve."
    return InputError(f"{id} is a task, not an operation. {advice}")


def _is_settled_so(resolution: Resolution, operator: Operator) -> bool:
    """Whether the log already agrees with the resolution."""
    operation = find_operation(operator, resolution.operation_id) if is_name(resolution.operation_id) else None
    if operation is None:
        return False
    if resolution.verdict is Verdict.APPLIED and operation.status is OperationStatus.SUCCEEDED:
        return True
    verdict = operation.verdicts.get(operation.attempt)
    if operation.status is OperationStatus.FAILED and verdict is resolution.verdict:
        return True
    # The verdict allowed another attempt, and that has since ended.
    return not operation.unsettled and verdict is None and resolution.verdict in operation.verdicts.values()


def _parse(fields: dict[str, Any], *, from_cells: bool) -> Resolution:
    operation_id, result, reason = (fields.get(name) for name in ("operation_id", "result", "reason"))
    outcome = column_name(str(fields.get("outcome")))
    if not isinstance(operation_id, str):
        raise ValueError('It has no operation_id. Write {"operation_id": "op_...", "outcome": "applied", "result": {}}')
    if outcome not in _OUTCOMES:
        raise ValueError(f"The outcome must be one of: {', '.join(_OUTCOMES)}.")
    if outcome == Verdict.APPLIED and result is None:
        raise ValueError("An applied operation needs a result for the model. Give one, if only {}.")
    if from_cells and result is not None:
        try:
            result = loads(result)
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise ValueError(f'The result is not JSON: {cause}. Write one such as {{"id": "re_1"}}.') from None
    if outcome != Verdict.APPLIED and result is not None:
        raise ValueError(f"It has a result, but its outcome is {outcome}. Remove the result, or say applied.")
    if result_json(result)[1]:
        raise ValueError("The result is too large or too deeply nested to be stored. Shorten it.")
    if not isinstance(reason, str | None):
        raise ValueError("The reason must be text.")
    attempts = str(fields.get("attempts") or "").strip().removesuffix(".0")
    if attempts and not (attempts.isdecimal() and len(attempts) < 10):
        raise ValueError("The attempts column must hold a whole number, as `workflow audit unsettled` gives it.")
    return Resolution(operation_id, Verdict(outcome), result, reason, int(attempts) if attempts else None)
