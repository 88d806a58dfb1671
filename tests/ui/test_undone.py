"""What has been undone is never shown as a plain success, and links to what undid it."""

import pytest

from tests.support.bookings import Seats
from tests.support.rig import turns
from workflow import ToolError, tool
from workflow.testing import call

pytestmark = pytest.mark.slow

GREEN = r'class="badge is-(?:completed|succeeded|ok)">'


@tool(key="trip")
def mail(trip: str) -> None:
    pass


class Trips:
    def __init__(self, office):
        self.rig, self.errors, self.site = office.rig, {}, office.desk()
        self.seats = Seats(self._inside, max_attempts=1)
        self.clerk = self.rig.agent(self.seats.reserve, self.seats.release, mail, name="booker")
        self.engine = self.rig.open(self.clerk, self.rig.agent(self.clerk.as_tool(), name="boss"))

    def _inside(self, name, ctx):
        if name in self.errors:
            raise self.errors[name]

    def book(self, *calls, id="t", **options):
        task = self.engine.run("booker", turns(call("reserve", trip="rome"), *calls), id=id, **options)
        self.operation = f"/operations/{task.calls[0].operation_id}"

    def undo(self, id="t", *, run=True):
        self.rig.output("undo", id, "--by", "ops")
        if run:
            self.engine.resume()
        return self.rig.value("SELECT id FROM workflow_tasks WHERE role = 'undo' AND caller_id = :id", id=id)


@pytest.fixture
def trips(office):
    return Trips(office)


@pytest.mark.parametrize(
    ("error", "run", "word"),
    [
        (None, True, "undone"),
        (None, False, "being undone"),
        (ToolError("NO", "It has flown."), True, "undo failed"),
        (ConnectionError(), True, "undo unknown"),
    ],
)
def test_a_task_its_call_its_operation_and_its_message_say_how_far_the_undo_came(trips, error, run, word):
    trips.book(thread="chat")
    site = trips.site
    assert site.get("/tasks/t").heading == "t completed" and site.get(trips.operation).heading.endswith(" succeeded")
    trips.errors = {"before release": error} if error else {}
    undo = trips.undo(run=run)
    task, operation, thread = map(site.get, ("/tasks/t", trips.operation, "/thread?name=chat"))
    assert task.heading == f"t completed {word}" and operation.heading.endswith(f"succeeded {word}")
    assert task.section("calls").startswith(f"Calls ok {word} reserve")
    assert f"completed {word} t" in thread.section("messages") and f"ok {word} reserve" in thread.section("messages")
    for page in (task, operation, thread):
        assert page.link(undo) == f"/tasks/{undo}"
    assert not any(page.all(GREEN) for page in (operation, thread))
    assert len(task.all(GREEN)) == (word == "undone")  # of the undo itself
    assert bool(task.forms) == (word == "undo failed")
    assert trips.seats.held == ([] if word == "undone" else ["rome"])


def test_a_partial_undo_says_what_stands(trips):
    trips.book(call("mail", trip="rome"))
    trips.undo()
    page = trips.site.get("/tasks/t")
    assert page.heading == "t completed partly undone" and "Side effects undone: 1 of 2." in page.section("summary")
    assert "ok undone reserve" in page.section("calls") and "ok not undone mail" in page.section("calls")
    assert trips.rig.output("show", "t").count(", undone by op_") == 1


def test_an_effect_that_another_task_undid_links_to_that_task_and_back(trips):
    trips.book()
    other = trips.engine.run("booker", turns(call("release", trip="rome")), id="other")
    page = trips.site.get("/tasks/t")
    assert page.heading == "t completed undone" and page.link("other")
    assert trips.site.get("/tasks/other").heading == "other completed"
    assert f'href="{trips.operation}"' in trips.site.get(f"/operations/{other.calls[0].operation_id}").body


def test_an_effect_that_another_task_still_counts_on_is_not_called_undone(trips):
    trips.book(id="sharer")
    trips.book()
    trips.undo()
    assert [trips.site.get(f"/tasks/{id}").heading for id in ("t", "sharer")] == [
        "t completed not undone",
        "sharer completed",
    ]
    assert trips.seats.held == ["rome"]


@pytest.mark.parametrize("asked_of", ["parent", "child"])
def test_a_parent_and_its_child_both_say_so_whichever_was_undone(trips, asked_of):
    trips.engine.run("boss", turns(call("booker", input=turns(call("reserve", trip="rome")))), id="t")
    child = trips.rig.value("SELECT id FROM workflow_tasks WHERE role = 'child'")
    trips.undo("t" if asked_of == "parent" else child, run=False)
    for word in ("being undone", "undone"):
        assert all(trips.site.get(f"/tasks/{id}").heading == f"{id} completed {word}" for id in ("t", child))
        assert trips.site.get("/tasks/t").section("calls").startswith(f"Calls ok {word} booker")
        trips.engine.resume()


def test_an_operation_is_still_undone_once_its_task_is_pruned(trips):
    trips.book()
    trips.undo()
    trips.rig.clock.advance(100)
    assert {each.outcome for each in trips.engine.prune(older_than=1, by="ops")} == {"pruned"}
    assert trips.site.get(trips.operation).heading.endswith("succeeded undone")
    assert trips.site.get("/tasks/t").heading == "t completed undo ended pruned"
