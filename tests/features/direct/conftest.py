from contextlib import ExitStack

import pytest

from tests.support.rig import LEASE, Rig
from workflow import Ledger


class LedgerRig(Rig):
    def __enter__(self):
        self._ledgers = ExitStack()
        return super().__enter__()

    def __exit__(self, *error):
        for latch in self._latches:
            latch.open()
        self._ledgers.close()
        super().__exit__(*error)

    def ledger(self, *tools, **options):
        return self._ledgers.enter_context(Ledger(tools, self.url, **{"clock": self.clock, "lease": LEASE} | options))


@pytest.fixture
def rig(log_url, tmp_path):
    with LedgerRig(log_url, folder=tmp_path) as rig:
        yield rig


@pytest.fixture
def sqlite_rig(sqlite_log_url, tmp_path):
    with LedgerRig(sqlite_log_url, folder=tmp_path) as rig:
        yield rig
