"""A server on the `mcp` package, and a client that dies with it."""

import os
import signal
import sys
from functools import partial

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.server import MCPServer
from mcp.shared.exceptions import ConnectionClosedError

from workflow import Ledger

from .shop import LOG, bare_refund, refund

if __name__ == "__main__":
    server = MCPServer("shop", log_level="ERROR")
    server.add_tool(Ledger([refund], LOG).wrap(refund) if sys.argv[1] == "True" else bare_refund)
    server.run()
else:
    from .plain_loop import ask, loop


def main(prompt, guarded):
    command = StdioServerParameters(command=sys.executable, args=["-m", __name__, str(guarded)], env=dict(os.environ))
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(command)) as client:

        def call(arguments):
            try:
                return portal.call(client.call_tool, "refund", arguments).content[0].text
            except ConnectionClosedError:
                os.kill(os.getpid(), signal.SIGKILL)

        [listed] = portal.call(client.list_tools).tools
        return loop(prompt, partial(ask, schema=listed.input_schema), call)
