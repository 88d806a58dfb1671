"""Stores a verdict or a delivery, with the task's sensitive values hidden in what was given."""

from collections.abc import Callable
from functools import partial

from workflow.common.errors import DecisionRefused
from workflow.features.children.tasks import child_of
from workflow.features.masking.masker import Masker
from workflow.features.masking.remasking import mask_again, masker_of
from workflow.features.restores.evidence import continuity_of
from workflow.features.restores.forgotten import objection_to_verdict
from workflow.ledger import deliveries, verdicts
from workflow.ledger.operation import NO_TASK, Operation
from workflow.ledger.storage import DELIVER
from workflow.runtime.records import Records
from workflow.store.decisions import Author

# Takes the result and the reason, as they may be shown.
_Settle = Callable[[str | None, str | None], Operation]


def resolve_masked(records: Records, finding: verdicts.Finding, *, dry_run: bool) -> Operation:
    def settle(masked: str | None, reason: str | None) -> Operation:
        objector = partial(objection_to_verdict, continuity_of(records.open()))
        return verdicts.resolve(records.store, finding._replace(reason=reason), masked, objector, dry_run=dry_run)

    return _masking(records, finding.operation_id, finding.result, finding.reason, settle, dry_run)


def deliver_masked(records: Records, report: deliveries.Report, author: Author, *, dry_run: bool) -> Operation:
    if child := records.open().read(partial(child_of, operation_id=report.operation_id)):
        raise DecisionRefused(f"Task {child} gives that operation its outcome. To end it: workflow cancel {child}")

    def settle(masked: str | None, reason: str | None) -> Operation:
        store, event = records.open(), author.event(DELIVER) | {"message": reason}
        deliver = partial(deliveries.deliver, report=report._replace(masked=masked), author=event, now=author.now)
        return (store.read(partial(deliver, dry_run=True)) if dry_run else store.write(deliver).result()).operation

    return _masking(records, report.operation_id, report.json, author.reason, settle, dry_run)


def _masking(
    records: Records, operation_id: str, result: str | None, reason: str | None, settle: _Settle, dry_run: bool
) -> Operation:
    store, operation = records.open(), records.operation(operation_id)
    log = records.logs(records.rows([operation.task_id]))[0] if operation and operation.task_id != NO_TASK else None
    masker = masker_of(log, operation) if log else Masker({})
    _, known = masker.values_since(0)
    masked = masker.result(operation.tool, result) if operation and result else None
    settled = settle(masked, reason and masker.text(reason))
    # A cancelled task has no driver that would do this.
    if log and not dry_run and masker.values_since(known)[0].given:
        store.write(partial(mask_again, task_ids=log.task_ids, masker=masker)).result()
    return settled
