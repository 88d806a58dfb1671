import pytest

from tests.support.payments import Payments
from tests.support.rig import LEASE
from workflow import Ledger, ToolError


def test_arguments_over_the_limit_are_refused_before_anything_is_stored(rig):
    refund, large = (payments := Payments()).tool(), "é" * 600_000  # the limit counts bytes
    with Ledger([refund], rig.url, clock=rig.clock, lease=LEASE) as ledger:
        for function in lambda **arguments: ledger.call(refund, arguments), ledger.wrap(refund, id="a"):
            with pytest.raises(ToolError) as refused:
                function(order_id=large, cents=1)
            assert refused.value.args == ("INVALID_ARGUMENTS", "the arguments are larger than 1,048,576 bytes", False)
        assert (ledger.operator.ids(), payments.attempts) == ([], [])
