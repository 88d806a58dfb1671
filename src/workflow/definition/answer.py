"""Checking a final answer against its type, and its reports against what the tools really returned."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import ValidationError

from workflow.common.codes import CallError
from workflow.common.text import dumps
from workflow.definition.reading import Misfit, RawReport, conform, decode, explain, walk
from workflow.definition.schema import REPORT, Schema

_SURROGATE = re.compile("[\ud800-\udfff]")


class AnsweredCall(Protocol):
    """A call that has its output, as the checks on an answer need it."""

    @property
    def call_id(self) -> str: ...
    @property
    def tool(self) -> str: ...
    @property
    def arguments(self) -> Any: ...
    @property
    def operation_id(self) -> str | None: ...
    @property
    def envelope(self) -> Mapping[str, Any]: ...


class Rejected(Exception):
    """The answer cannot be delivered. The message tells the model what to fix."""

    def __init__(self, error_type: str, message: str, call_id: str | None = None) -> None:
        super().__init__(error_type, message, call_id)
        self.error_type = error_type
        self.message = message
        self.call_id = call_id

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True)
class Checked:
    """An answer that has passed, as an object and as the JSON to store.

    `rewritten` lists the calls whose error message the model had retold in other words.
    """

    value: Any
    json: str
    rewritten: list[str]


class AnswerFormat:
    """An agent's `answer` type: its schema for the API, and the checks on what the model sends."""

    def __init__(self, answer_type: Any) -> None:
        self._schema = schema = Schema(answer_type)
        name = re.sub(r"[^a-zA-Z0-9_-]+", "_", getattr(answer_type, "__name__", "")).strip("_")[:64] or "answer"
        self.wire: dict[str, Any] = {"type": "json_schema", "name": name, "schema": schema.wire, "strict": True}
        nodes = list(schema.reachable(schema.root))
        self.has_reports = any(REPORT in node for node in nodes)
        self._has_report_list = any(
            REPORT in inner for node in nodes if "items" in node for inner in schema.reachable(node)
        )

    def load(self, json_text: str) -> Any:
        """The answer object, from the JSON that `check` gave."""
        return self._schema.adapter.validate_json(json_text, by_alias=True, by_name=True)

    def check(self, text: str, calls: Sequence[AnsweredCall]) -> Checked:
        """The answer in `text`, with the stored messages and data in place of the model's. Raises Rejected."""
        try:
            decoded = decode(text)
        except ValueError as error:
            raise Rejected("invalid_json", f"The answer cannot be read: {error}. Send one JSON object only.") from None
        try:
            answer = conform(self._schema, self._schema.root, decoded)
        except Misfit as error:
            raise Rejected("schema", f"The answer does not fit its schema: {error}.") from None
        value = self._build(answer)
        rewritten: list[str] = []
        if self.has_reports:
            reports = [part for part in walk(answer) if isinstance(part, RawReport)]
            envelopes = {call.call_id: call.envelope for call in calls}
            for report in reports:
                _compare(report, envelopes)
            self._require_failures({report.field("call_id") for report in reports}, calls)
            for report in reports:
                if _substitute(report, envelopes[report.field("call_id")]):
                    rewritten.append(report.field("call_id"))
            try:
                value = self._build(answer)
            except Rejected:
                for report in reports:
                    _require_fit(report)
                raise
        return Checked(value, self._stored(value, answer), list(dict.fromkeys(rewritten)))

    def _build(self, answer: Any) -> Any:
        try:
            return self.load(_readable(answer))
        except ValidationError as error:
            raise Rejected("schema", f"The answer does not fit its schema: {explain(error)}.") from None
        except Exception as error:
            # Users' validators run here. One that breaks on an odd answer must not take the worker with it.
            raise Rejected("schema", f"The answer's values could not be checked ({type(error).__name__}).") from error

    def _stored(self, value: Any, answer: Any) -> str:
        """The JSON to store for an answer, which must load back as the same value."""
        # The object's own JSON has defaults filled in and values tidied. But one-way aliases, excluded fields
        # and custom serializers can keep it from loading back, while the JSON it was built from always does.
        with suppress(Exception):
            plain = self._schema.adapter.dump_python(value, mode="json", by_alias=True, round_trip=True, warnings=False)
            if self.load(text := dumps(plain)) == value:
                return text
        return _readable(answer)

    def _require_failures(self, reported: set[str], calls: Sequence[AnsweredCall]) -> None:
        """Rejects an answer that leaves out a failure which still stands."""
        failures = self._standing_failures(calls)
        missing = [call for call in failures if call.call_id not in reported]
        if missing and (self._has_report_list or len(missing) == len(failures)):
            listed = ", ".join(f"{call.call_id} ({call.tool}: {call.envelope['error']['code']})" for call in missing)
            how_many = "each" if self._has_report_list else "one"
            message = f'The answer leaves out failed calls: {listed}. Report {how_many} of them with status "error".'
            raise Rejected("report_missing", message, missing[0].call_id)

    def _standing_failures(self, calls: Sequence[AnsweredCall]) -> list[AnsweredCall]:
        """The calls that failed, less those that a later call succeeded at."""
        failures, succeeded = [], set[tuple[str, ...]]()
        for call in reversed(calls):
            by_tool = ("tool", call.tool)
            by_arguments = ("arguments", call.tool, json.dumps(call.arguments, sort_keys=True))
            by_operation = ("operation", call.operation_id or "")
            if call.envelope["ok"]:
                succeeded |= {by_tool, by_arguments, by_operation}
                continue
            if call.operation_id:
                # With scope="call" no two calls are one operation, and the same arguments are the same request.
                cures = [by_operation, by_arguments]
            elif call.envelope["error"]["code"] == CallError.INVALID_ARGUMENTS or not self._has_report_list:
                cures = [by_tool]
            else:
                cures = [by_arguments]
            if succeeded.isdisjoint(cures):
                failures.append(call)
        return failures[::-1]


def _substitute(report: RawReport, envelope: Mapping[str, Any]) -> bool:
    """Put the stored values in the report. True if the model had changed the error's message."""
    if not envelope["ok"]:
        error, stored = report.field("error"), envelope["error"]["message"]
        retold, error["message"] = error["message"], stored
        return bool(retold != stored)
    if report.has_typed_data:
        report[report.spelling("data")] = envelope["data"]
    return False


def _readable(value: Any) -> str:
    """JSON that Pydantic can read. It refuses lone surrogates, so each is spelled out as six characters."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return _SURROGATE.sub(lambda match: f"\\\\u{ord(match[0]):04x}", text)


def _compare(report: RawReport, envelopes: Mapping[str, Mapping[str, Any]]) -> None:
    """Rejects a report that names no call, or disagrees with the stored outcome."""
    call_id, error = report.field("call_id"), report.field("error")
    if call_id not in envelopes:
        known = f"Use one of: {', '.join(envelopes)}." if envelopes else "No tool has been called."
        raise Rejected("report_unknown_call", f"There is no call {call_id[:80]!r}. {known}", call_id)
    stored = envelopes[call_id]["error"]
    if envelopes[call_id]["ok"]:
        if report.field("status") != "ok" or error is not None:
            message = f'Call {call_id} succeeded. Report it with status "ok" and a null error.'
            raise Rejected("report_mismatch", message, call_id)
    elif (
        report.field("status") != "error"
        or report.field("data") is not None
        or error is None
        or (error["code"], error["retryable"]) != (stored["code"], stored["retryable"])
    ):
        message = (
            f'Call {call_id} failed. Report it with status "error", null data, '
            f"code {dumps(stored['code'])} and retryable {dumps(stored['retryable'])}."
        )
        raise Rejected("report_mismatch", message, call_id)


def _require_fit(report: RawReport) -> None:
    """Rejects a report whose type cannot hold what the call really returned."""
    try:
        report.model.model_validate_json(_readable(report), by_alias=True, by_name=True)
    except Exception as error:
        call_id = report.field("call_id")
        cause = explain(error, hiding=report) if isinstance(error, ValidationError) else type(error).__name__
        message = (
            f"What call {call_id} really returned does not fit this report ({cause}). "
            "Report a call whose result fits, or leave this one out."
        )
        raise Rejected("schema", message, call_id) from None
