import pytest

from workflow import Caller, ToolContext, procedure, tool


class Shop:
    """Three services and the undo of one. `done` lists their effects, and each of `errors` is raised once."""

    def __init__(self):
        self.done, self.errors, self.runs = [], {}, 0

    def tool(self, name, **options):
        def act(ctx: ToolContext, customer: str, cents: int = 0) -> dict:
            if self.errors.get(name):
                raise self.errors[name].pop(0)
            self.done.append(f"{name} {customer}")
            return {"id": f"{name}-{customer}"}

        keyed = {} if options.keys() & {"undoes", "scope"} or options.get("effect") == "read" else {"key": "customer"}
        setattr(self, name, tool(act, name=name, **keyed | options))
        return getattr(self, name)

    def tools(self, **options):
        """`options` has those of each tool, by its name."""
        made = [self.tool(name, **options.get(name, {})) for name in ("charge", "provision", "welcome")]
        return [*made, self.tool("refund", undoes=self.charge)]

    def onboard(self, tools=None, **options):
        @procedure(tools=tools or self.tools(), **options)
        def onboard(call: Caller, customer: str, cents: int) -> dict:
            """Charge a customer, and set them up."""
            self.runs += 1
            paid = call(self.charge, customer=customer, cents=cents)
            call(self.provision, customer=customer)
            call(self.welcome, customer=customer)
            return {"receipt": paid["id"]}

        return onboard


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def run(sqlite_rig):
    """Runs a function of the caller alone as a procedure, and checks the log."""

    def run(function, *tools, **options):
        engine = sqlite_rig.open(procedure(function, tools=tools, name="job", **options))
        task = engine.run("job", {}, id="job")
        assert engine.verify() == []
        return engine, task

    return run
