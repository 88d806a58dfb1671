import json
import sys

import pytest

from workflow.common.errors import DefinitionError
from workflow.definition.app import load_app, pick_agent

HEADER = "from workflow.definition.agent import Agent\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize("app", ["shop_app.py", "shop_app"])
def test_an_app_is_loaded_by_path_or_module(tmp_path, app):
    (tmp_path / "shop_app.py").write_text(HEADER + "a = alias = Agent('a')\nb = Agent('b')")
    agents = load_app(app)
    assert [agent.name for agent in agents] == ["a", "b"]
    assert pick_agent(agents, "b") is pick_agent(agents[1:], None)
    for name in (None, "c"):
        with pytest.raises(DefinitionError, match="--agent: a, b"):
            pick_agent(agents, name)


def test_an_app_imports_its_neighbours_and_displaces_no_module(tmp_path):
    (tmp_path / "apps").mkdir()
    (tmp_path / "apps/neighbour.py").write_text("NAME = 'a'")
    (tmp_path / "apps/json.py").write_text(HEADER + "import neighbour\na = Agent(neighbour.NAME)")
    assert load_app("apps/json.py")[0].name == "a"
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def (", r"broken.py, line 2: SyntaxError"),
        ("raise SystemExit(0)", "broken.py, line 2: it exits"),
        ("import json; json.loads('')", "broken.py, line 2: JSONDecodeError"),
        ("raise OSError('one\\ntwo')", "line 2: OSError: one two"),
        ("Agent('a', max_turns=0)", "broken.py, line 2: Agent 'a': max_turns"),
        ("from . import tools", "Name the app as a module"),
        ("", "has no agent"),
    ],
)
def test_a_broken_app_gives_one_line_with_the_place(tmp_path, source, message):
    (tmp_path / "broken.py").write_text(HEADER + source)
    with pytest.raises(DefinitionError, match=message):
        load_app("broken.py")


def test_an_app_as_windows_saves_it_loads_or_names_the_encoding(tmp_path):
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / f"{encoding}.py").write_text(HEADER + "a = Agent('café')", encoding, newline="\r\n")
    assert load_app("utf-8-sig.py")[0].name == "café"
    for app in ("utf-16.py", "cp1252.py"):
        with pytest.raises(DefinitionError, match="Save the file as UTF-8"):
            load_app(app)


@pytest.mark.parametrize("app", ["absent.py", "absent.module", "", "."])
def test_a_missing_app_is_named(app):
    with pytest.raises(DefinitionError, match=f"Cannot load the app {app}: .*([Nn]o such|No module)"):
        load_app(app)
