"""The JSON string in every function_call_output.

A result is stored once, in its envelope. The audit views cut it out again by position, so the order of the keys is
part of the storage format: `data` is the first key that can hold a tool's text, and SUCCESS_TAIL follows it.
"""

from workflow.common.text import dumps

DATA_KEY = '"data":'
SUCCESS_TAIL = ',"error":{"code":null,"message":null,"retryable":false}}'

# The API takes 10,485,760 characters in one output. The rest is room for the envelope.
MAX_RESULT_CHARS = 10_000_000
MAX_ERROR_CHARS = 100_000


def _head(call_id: str | None) -> str:
    return "{" if call_id is None else f'{{"call_id":{dumps(call_id)},'


def success(data_json: str, *, call_id: str | None, replayed: bool = False) -> str:
    """The envelope of a result. It names its call only if `call_id` is given."""
    flags = '"ok":true,"replayed":true,' if replayed else '"ok":true,'
    return f"{_head(call_id)}{flags}{DATA_KEY}{data_json}{SUCCESS_TAIL}"


def failure(code: str, message: str, retryable: bool, *, call_id: str | None) -> str:
    """The envelope of an error, whose code and message are cut to their limit."""
    error = dumps({"code": code[:MAX_ERROR_CHARS], "message": message[:MAX_ERROR_CHARS], "retryable": retryable})
    return f'{_head(call_id)}"ok":false,{DATA_KEY}null,"error":{error}}}'


def data_of(success_envelope: str) -> str:
    """The JSON of the result in an envelope."""
    return success_envelope[success_envelope.index(DATA_KEY) + len(DATA_KEY) : -len(SUCCESS_TAIL)]


def unavailable(cause: str) -> str:
    """The data that stands in for the result of a call that did succeed."""
    return dumps({"result_unavailable": f"The call succeeded and must not be repeated, but its result {cause}."})
