"""What `workflow run` shows on stderr while its task runs."""

from workflow.cli.terminal import note, one_line
from workflow.features.watch.events import Discarded, Event, StepStored, TextDelta
from workflow.log.codec import Kind


class Live:
    def __init__(self, task_id: str, *, shows_text: bool) -> None:
        self.text = ""  # shown since the last request
        self._task_id, self._shows_text = task_id, shows_text
        self._announced = self._mid_line = False

    def take(self, event: Event) -> None:
        if isinstance(event, StepStored):
            self._step(event)
        elif isinstance(event, TextDelta) and self._shows_text and event.text:
            self.text += event.text
            self._mid_line = not event.text.endswith("\n")
            note(event.text, end="")
        elif isinstance(event, Discarded) and self.text:
            self.text = ""
            self._line(f"[The text above is discarded. {event.reason}]")

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            note()

    def _step(self, step: StepStored) -> None:
        # The first step is stored before any request is sent, and after every check of the input.
        if not self._announced:
            self._announced = True
            self._line(f"Task {self._task_id}")
        if step.kind == Kind.REQUEST:
            self.text = ""
            self.end_line()
        elif step.kind == Kind.TOOL_STARTED:
            self._line(f"  {step.name}: running")
        elif step.kind == Kind.FUNCTION_CALL_OUTPUT:
            replayed = isinstance(step.content, dict) and step.content.get("replayed")
            self._line(f"  {step.name}: {step.code or step.status}{', from an earlier call' if replayed else ''}")
        elif step.kind == Kind.REQUEST_FAILED:
            self._line(f"  the request failed ({', '.join(filter(None, [step.status, step.code]))})")
        elif step.kind == Kind.REPAIR:
            self._line(f"  repairing the request ({step.status})")
        elif step.kind == Kind.WAITING:
            self._line(f"  waiting ({step.code})")

    def _line(self, text: str) -> None:
        self.end_line()
        note(one_line(text))
