import os
import subprocess
import sys

import pytest

from workflow.testing import call, say

UNTIDY = """
import sys
from workflow import Agent, Engine

engine = Engine([Agent("support")], sys.argv[1])
print(engine.run("support", "Hi").answer)
half_read = engine.stream("support", "Hi")
next(half_read)
"""


@pytest.mark.slow
def test_a_script_that_closes_nothing_exits_quietly(chat, tmp_path):
    chat.server.script = [say("done")]
    environment = os.environ | chat.server.env | {"TMPDIR": str(tmp_path)}
    ran = subprocess.run([sys.executable, "-c", UNTIDY, chat.url], env=environment, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "done\n", "")


def test_an_exit_from_a_callback_reaches_the_caller_and_the_engine_goes_on(chat):
    engine = chat.start([call("refund", order="42"), say("done")])
    engine.submit(chat.agent, "Hi")
    with pytest.raises(SystemExit):
        engine.work(until_idle=True, on_task=lambda task: sys.exit(4))
    assert chat.again().answer == "done"
