"""The package `mcp` is an extra, which most programs lack."""

import subprocess
import sys

PROGRAM = """
import sys
sys.modules["mcp"] = None
from workflow import DefinitionError, mcp_tools
try:
    mcp_tools(["server"], {})
except DefinitionError as error:
    print(error)
"""


def test_mcp_tools_can_be_imported_and_says_what_to_install():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert "mcp_tools needs the extra mcp" in done.stdout, done.stderr
