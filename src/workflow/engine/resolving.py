"""Stores an operator's verdict with the task's sensitive values hidden in what they typed."""

from functools import partial

from workflow.engine.records import Records
from workflow.ledger import verdicts
from workflow.ledger.operation import Operation
from workflow.log.masking import Masker
from workflow.store.remasking import mask_again, masker_of


def resolve_masked(records: Records, finding: verdicts.Finding, *, dry_run: bool) -> Operation:
    store, operation = records.open(), records.operation(finding.operation_id)
    log = records.logs(records.rows([operation.task_id]))[0] if operation else None
    masker = masker_of(log, operation) if log else Masker({})
    _, known = masker.values_since(0)
    masked = masker.result(operation.tool, finding.result) if operation and finding.result else None
    finding = finding._replace(reason=finding.reason and masker.text(finding.reason))
    settled = verdicts.resolve(store, finding, lambda *_: masked, dry_run=dry_run)
    # A cancelled task has no driver that would do this.
    if log and not dry_run and masker.values_since(known)[0].given:
        store.write(partial(mask_again, task_ids=log.task_ids, masker=masker)).result()
    return settled
