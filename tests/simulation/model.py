"""The scripted model: it follows the plan in its latest message, and records what each request showed it."""

import itertools
import json
from collections import Counter
from dataclasses import dataclass

from tests.simulation.plans import Call, call_for, is_child, without_groups
from tests.simulation.world import receipts_in
from workflow.loop.retries import MAX_REQUEST_FAILURES
from workflow.testing import Fault, raw_call, refuse, say


@dataclass(frozen=True)
class Request:
    at: int
    label: str
    earlier_labels: list[str]  # of the thread's earlier messages
    outputs: list[tuple[Call, dict]]  # every envelope in the history
    notes: str  # the text of the messages that the engine added


class Model:
    def __init__(self, world):
        self.requests = []
        self._world = world
        self._calls = {}
        self._refused = set()
        self._failures = Counter()
        self._numbers = itertools.count(1)

    def call(self, call_id):
        """The call with this id, or None if the model did not make it."""
        return self._calls.get(call_id)

    def __call__(self, turn):
        texts = [_text_of(item) for item in turn.items if item.get("role") in ("user", "developer", "system")]
        *earlier, latest = [json.loads(text) for text in texts if _is_plan(text)]
        outputs = [(self._calls[id], output) for id, output in zip(turn.output_ids, turn.outputs, strict=True)]
        notes = " ".join(text for text in texts if not _is_plan(text))
        label, tenant = latest["label"], latest["tenant"]
        self.requests.append(Request(self._world.tick(), label, [each["label"] for each in earlier], outputs, notes))

        own = [output for call, output in outputs if call.label == label]
        answered, plan = len(own), without_groups(latest["plan"])
        for place, step in enumerate(plan, 1):
            step_label = f"{label}:{place}"
            if step == "again":
                heard = own[len(own) - answered - 1]["error"]["code"]
                if heard != "CHILD_FAILED" or not is_child(plan[place - 2]):
                    continue
                step, step_label = plan[place - 2], f"{label}:{place - 1}"
            if step == "outage":
                if answered == 0 and self._failures[step_label] < MAX_REQUEST_FAILURES:
                    self._failures[step_label] += 1
                    return Fault.http(500, message=f"It is down at {step_label}.")
            elif step == "refuse":
                # Only once, so that a retry gets further.
                if answered == 0 and step_label not in self._refused:
                    self._refused.add(step_label)
                    return refuse(step_label)
            elif answered:
                answered -= 1
            else:
                name, arguments = call_for("give_up" if step == "end" else step, step_label, tenant)
                id = f"call_{next(self._numbers):04}"
                self._calls[id] = Call(id, label, name, tenant, arguments, self._world.tick())
                return raw_call(name, json.dumps(arguments), id)
        return say(" ".join(["Done.", *receipts_in(own)]))


def _is_plan(text):
    return text.startswith('{"label"')


def _text_of(item):
    content = item["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
