"""Every way of choosing tasks takes a filter to mean the same."""

import pytest

from tests.support.rig import turns
from workflow import InputError


def test_the_list_and_an_export_choose_the_same_tasks(rig):
    engine = rig.open(rig.agent(), rig.agent(name="other"))
    for id, agent, tenant in [("a", "clerk", "o'neil %"), ("b", "clerk", "acme"), ("c", "other", "acme")]:
        engine.submit(agent, turns(), id=id, tenant=tenant, context={"user": id})
    for filters, ids in [
        ({"tenant": "o'neil %"}, ["a"]),
        ({"tenant": "acme", "agent": "clerk"}, ["b"]),
        ({"tenant": "acme", "where": {"context.user": "c"}}, ["c"]),
        ({"batch": "none"}, []),
    ]:
        assert engine.ids(**filters) == [row["task_id"] for row in engine.export("tasks", **filters)] == ids


def test_a_filter_that_is_empty_or_not_text_is_refused_everywhere(sqlite_rig):
    engine = sqlite_rig.engine()
    for filters in [{"tenant": ""}, {"agent": " "}, {"batch": 7}, {"where": {}}, {"colour": "red"}]:
        for choose in (engine.list, engine.counts, engine.export, lambda **given: engine.audit("costs", **given)):
            with pytest.raises(InputError):
                choose(**filters)
