"""A server that lacks or refuses the functions that tell its timeline and its system identifier."""

import uuid

import pytest
from sqlalchemy import make_url

from tests.support.backups import Backup, refund
from tests.support.rig import Rig, codes
from tests.support.sql import column, query
from workflow import Engine, LogRewound, Operator

pytestmark = pytest.mark.slow

FUNCTIONS = "pg_walfile_name(pg_lsn), pg_control_system()"


def raising(state):
    return f"""
        CREATE OR REPLACE FUNCTION pg_catalog.pg_current_wal_lsn() RETURNS pg_lsn LANGUAGE plpgsql
        AS 'BEGIN RAISE SQLSTATE ''{state}''; END'"""


def refunded(rig, payments, order, url=None):
    with Engine([rig.agent(payments.tool())], url or rig.url) as engine:
        return codes(refund(engine, order))


@pytest.mark.parametrize(
    "change",
    ["ALTER FUNCTION pg_walfile_name RENAME TO gone", raising("0A000"), raising("55000")],
    ids=["missing", "unsupported", "wal_level"],
)
def test_it_works_and_the_witness_still_sees_a_restore(postgres_url, payments, tmp_path, change):
    query(postgres_url, change)
    with Rig(postgres_url) as rig:
        assert refunded(rig, payments, "1") == ["ok"]
        backup = Backup(rig.url, tmp_path)
        assert refunded(rig, payments, "2") == ["ok"]
        backup.restore()
        with pytest.raises(LogRewound):
            refunded(rig, payments, "2")
        with Operator(rig.url) as operator:
            assert operator.recover().rewound and operator.recover(nothing_lost=True).rewound is None
        assert (refunded(rig, payments, "3"), len(payments.refunds)) == (["ok"], 3)


@pytest.mark.parametrize("is_refused_first", [True, False])
def test_a_role_that_is_refused_shares_a_log_with_one_that_is_not(postgres_url, payments, is_refused_first):
    role = f"role_{uuid.uuid4().hex[:8]}"
    refused = make_url(postgres_url).set(username=role, password=role).render_as_string(False)
    query(postgres_url, f"CREATE ROLE {role} LOGIN PASSWORD '{role}' IN ROLE pg_read_all_data, pg_write_all_data")
    try:
        query(postgres_url, f"REVOKE EXECUTE ON FUNCTION {FUNCTIONS} FROM PUBLIC")
        with Rig(postgres_url) as rig:
            rig.output("db", "upgrade")
            urls = [refused, rig.url] if is_refused_first else [rig.url, refused]
            for order, url in enumerate(urls * 2):
                with Operator(url) as operator:
                    assert operator.recover().rewound is None
                assert refunded(rig, payments, str(order), url) == ["ok"]
        assert column(postgres_url, "SELECT timeline FROM workflow_identity") == [1]
    finally:
        query(postgres_url, f"DROP ROLE {role}")
