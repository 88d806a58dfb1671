"""Release 0.1.0 had no named batches. Its unfinished rows join one when their file is next run."""

from tests.formats.test_version_1 import DONE_BEFORE, FOLDER, effects, engine, restored, server  # noqa: F401


def test_a_pause_holds_them_and_their_spending_is_the_batchs(engine, tmp_path):  # noqa: F811
    engine.seal(tmp_path / "seal")
    engine.batch("shop", FOLDER / "rows.csv", submit_only=True)
    engine.pause("rows.csv")
    engine.resume()
    assert (engine.get("row-2").status, effects()) == ("queued", sorted([*DONE_BEFORE, "refund:Q1"]))

    engine.unpause("rows.csv")
    engine.resume()
    (batch,), row = engine.batches(), engine.get("row-2")
    assert (row.status, row.batch, batch.tokens) == ("completed", "rows.csv", row.usage.total_tokens)
    assert (engine.get("queued").batch, engine.verify(seal=tmp_path / "seal")) == (None, [])
