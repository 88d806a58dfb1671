"""A client that is made once, at the top of a module, and then meets a second event loop or a fork."""

import subprocess

import pytest

from tests.support.rig import Rig
from workflow.testing import say

pytestmark = pytest.mark.slow

START = """
import asyncio, os, sys
import openai
from workflow import Agent, AsyncEngine, Engine, InputError

url, transport = sys.argv[1:]
client = openai.AsyncOpenAI(http_client=getattr(openai, transport)() if transport else None)

def report(task):
    print(task.error.message if task.error else task.status, flush=True)
"""
TWO_LOOPS = """
async def run(client):
    async with AsyncEngine([Agent("a", client=client)], url) as engine:
        report(await engine.run("a", "Hello"))

for each in (client, client, openai.AsyncOpenAI()):
    asyncio.run(run(each))
"""
FORK = """
def run(client):
    try:
        with Engine([Agent("a", client=client)], url) as engine:
            report(engine.run("a", "Hello"))
    except InputError as error:
        print(error, flush=True)

def in_child():
    if os.fork():
        os.wait()
    else:
        run(client.with_options(timeout=30))
        os._exit(0)

with Engine([Agent("a", client=client)], url) as engine:
    engine.prepare()
in_child()
run(client)
in_child()
run(client)
"""


def printed(rig, program, transport):
    process = rig.spawn(rig.url, transport, program=("-c", START + program), stdout=subprocess.PIPE)
    return process.communicate()[0].splitlines()


@pytest.mark.parametrize("transport", ["", "DefaultAioHttpClient"])
def test_a_second_event_loop_is_named_as_the_cause(sqlite_log_url, transport):
    with Rig(sqlite_log_url, [say("Hi")]) as rig:
        first, second, with_a_new_client = printed(rig, TWO_LOOPS, transport)

    assert (first, with_a_new_client) == ("completed", "completed")
    assert "used on another event loop" in second


def test_a_child_sends_nothing_on_its_parents_connection(sqlite_log_url):
    with Rig(sqlite_log_url, [say("Hi")]) as rig:
        unused, parent, refused, parent_again = printed(rig, FORK, "")

    assert ([unused, parent, parent_again], len(rig.requests)) == (["completed"] * 3, 3)
    assert "used before the process forked" in refused
