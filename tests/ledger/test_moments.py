"""How much time can lie between two moments, when a clock may have stepped."""

import pytest

from workflow.common.clock import Moment, Timer

SQLITE = Moment(1000.0, "a", 50.0)
POSTGRES = Moment(1000.0, "a", 50.0, 2000.0)


@pytest.mark.parametrize(
    ("earlier", "now", "least", "most"),
    [
        pytest.param(SQLITE, Moment(1010.0, "a", 60.0), 10, 10, id="clocks agree"),
        pytest.param(SQLITE, Moment(1500.0, "a", 60.0), 10, 500, id="stepped forward, or suspended"),
        pytest.param(SQLITE, Moment(500.0, "a", 60.0), 10, 10, id="stepped back"),
        pytest.param(SQLITE, Moment(1500.0, "b", 20.0), 20, 500, id="restarted"),
        pytest.param(SQLITE, Moment(500.0, "b", 20.0), 0, 20, id="restarted and stepped back"),
        pytest.param(SQLITE, Moment(1010.0, "?b", 60.0), 10, 10, id="no boot id"),
        pytest.param(SQLITE, Moment(1500.0, "?b", 60.0), 10, 500, id="no boot id, and stepped forward"),
        pytest.param(SQLITE, Moment(500.0, "?b", 60.0), 0, 10, id="no boot id, and stepped back"),
        pytest.param(SQLITE, Moment(1500.0, "?b", 20.0), 20, 500, id="no boot id, and restarted"),
        pytest.param(Moment(1000.0, "12345678a", 50.0), Moment(1010.0, "12345678b", 9e6), 10, 10, id="shifted"),
        pytest.param(POSTGRES, Moment(1010.0, "b", 9e6, 2010.0), 10, 10, id="another host"),
        pytest.param(POSTGRES, Moment(1500.0, "b", 9e6, 2010.0), 10, 500, id="database stepped forward"),
        pytest.param(POSTGRES, Moment(500.0, "b", 9e6, 2010.0), 0, 10, id="database stepped back"),
        pytest.param(POSTGRES, Moment(1010.0, "b", 9e6, 2500.0), 10, 500, id="the other host is ahead"),
        pytest.param(Moment(1000.0), Moment(1010.0, "a", 3.0), 10, 10, id="only a wall clock was read"),
        pytest.param(Moment(1000.0), Moment(1010.0), 10, 10, id="no boot is not one boot"),
    ],
)
def test_least_and_most(earlier, now, least, most):
    assert (now.least_since(earlier), now.most_since(earlier)) == (least, most)


def test_plus_moves_every_clock():
    assert SQLITE.plus(5) == Moment(1005.0, "a", 55.0)
    assert POSTGRES.plus(5) == Moment(1005.0, "a", 55.0, 2005.0)


def test_a_timer_runs_out_only_when_it_surely_has():
    timer = Timer(SQLITE, 30.0)
    assert timer.ends_at == 1030
    assert [timer.left(SQLITE.plus(seconds)) for seconds in (-5, 0, 30, 45)] == [30, 30, 0, -15]
    assert timer.left(Moment(9000.0, "a", 60.0)) == 20
