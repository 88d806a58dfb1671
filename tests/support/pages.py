"""Runs a page's examples in a process of their own, since some set up logging or tracing for good."""

import os
import runpy
import shlex
import signal
import subprocess
import sys

from tests.support.forking import exit_code


def _run(script, environment):
    os.chdir(script.parent)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, suffix in (1, ".out"), (2, ".err"):
        os.dup2(os.open(script.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    runpy.run_path(str(script), run_name="__main__")


def run_script(script, environment):
    """What it printed."""
    code = exit_code(_run, script, os.environ | environment)
    assert code == 0, script.with_suffix(".err").read_text(encoding="utf-8")
    return script.with_suffix(".out").read_text(encoding="utf-8")


def _workflow(arguments, folder, environment, output):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in 1, 2:
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = ["workflow", *arguments]
    runpy.run_module("workflow", run_name="__main__")


class Terminal:
    """A reader's shell, with no API key. `workflow` is forked, to save its imports, and bash runs everything else."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}

    def type(self, command):
        """What it printed, on both streams."""
        words = shlex.split(command, comments=True)
        if words[0] == "export":
            self.environment |= dict(word.split("=") for word in words[1:])
            return ""
        if "workflow" not in words[:2]:
            done = subprocess.run(["bash", "-c", command], cwd=self.folder, capture_output=True, text=True, check=True)
            return done.stdout.removeprefix("\ufeff")  # a terminal shows no byte order mark
        at = words.index("workflow")
        environment = self.environment | dict(word.split("=") for word in words[:at])
        arguments = words[at + 1 : words.index(">") if ">" in words else None]
        output = self.folder / "terminal.out"
        output.write_text("")
        code = exit_code(_workflow, arguments, self.folder, environment, output)
        return output.read_text(encoding="utf-8") + ("Killed\n" if code == -signal.SIGKILL else "")
