"""What makes two calls the same operation.

The canonical form is part of every stored operation id. Any change to it makes old operations look new,
and so repeats them.
"""

import dataclasses
import hashlib
import json
from collections import deque
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel, NameEmail, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from workflow.log.masking import MASK

_SECRETS = (SecretStr, SecretBytes, Secret)
_SEQUENCES = (list, tuple, deque)
_ADDRESSES = (AnyUrl, NameEmail, IPv4Address, IPv6Address, IPv4Network, IPv6Network)
_MICROSECOND = timedelta(microseconds=1)
_EPOCH = datetime(1970, 1, 1)

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclasses.dataclass(frozen=True, slots=True)
class Identity:
    """`key` is for auditors, with sensitive values masked. `digest` covers the compared arguments."""

    operation_id: str
    key: Any
    digest: str


def fingerprint(value: Any, length: int) -> str:
    return hashlib.sha256(_encode(_canonical(value)).encode(errors="surrogatepass")).hexdigest()[:length]


def _number(value: int | float | Decimal) -> str:
    if isinstance(value, float):
        value = int(value) if value.is_integer() else Decimal(float.__repr__(value))
    # Not Decimal.normalize, which rounds to the context's precision.
    sign, digits, exponent = Decimal(value).as_tuple()
    if not isinstance(exponent, int):
        raise ValueError("a number that is not finite has no stable form")
    significant = "".join(map(str, digits)).rstrip("0")
    return f"{'-' * sign}{significant}e{exponent + len(digits) - len(significant)}" if significant else "0"


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in type(value).model_fields} | (value.model_extra or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _canonical(value: Any) -> Any:
    """Null, a boolean, a string, or a list that starts with its kind."""
    if isinstance(value, Enum):
        return _canonical(value.value)
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int | float | Decimal):
        return ["number", _number(value)]
    if isinstance(value, _SEQUENCES):
        return ["list", *map(_canonical, value)]
    if isinstance(value, set | frozenset):
        return ["set", *sorted(map(_canonical, value), key=_encode)]
    if isinstance(value, RootModel):
        return _canonical(value.root)
    if isinstance(value, _SECRETS):
        return _canonical(value.get_secret_value())
    if isinstance(value, _ADDRESSES):
        return ["address", str(value)]
    if (fields := _fields(value)) is not None:
        pairs = [[_canonical(name), _canonical(member)] for name, member in fields.items()]
        return ["map", *sorted(pairs, key=lambda pair: _encode(pair[0]))]
    if isinstance(value, datetime):
        # By subtraction, since converting a date in the year 1 or 9999 to UTC can overflow.
        if value.utcoffset() is None:
            return ["local datetime", (value.replace(tzinfo=None) - _EPOCH) // _MICROSECOND]
        return ["instant", (value - _EPOCH.replace(tzinfo=UTC)) // _MICROSECOND]
    if isinstance(value, date):
        return ["date", value.isoformat()]
    if isinstance(value, time):
        return ["time", _canonical(datetime.combine(_EPOCH, value))]
    if isinstance(value, timedelta):
        return ["duration", value // _MICROSECOND]
    if isinstance(value, UUID):
        return ["uuid", value.hex]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, PurePath):
        return ["path", value.as_posix()]
    if isinstance(value, Fraction):
        return ["fraction", str(value)]
    raise ValueError(f"a {type(value).__name__} has no stable form. Use text, numbers, dates or tuples of them")


def for_auditors(value: Any, sensitive: frozenset[str]) -> Any:
    """The JSON form of a key that has a canonical form, with sensitive fields masked at any depth."""
    if isinstance(value, Enum):
        return for_auditors(value.value, sensitive)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, _SECRETS):
        return MASK
    if isinstance(value, RootModel):
        return for_auditors(value.root, sensitive)
    if isinstance(value, _SEQUENCES):
        return [for_auditors(member, sensitive) for member in value]
    if isinstance(value, set | frozenset):
        return sorted((for_auditors(member, sensitive) for member in value), key=_encode)
    if (fields := _fields(value)) is None:
        return to_jsonable_python(value, bytes_mode="hex", fallback=str)
    hidden = set(sensitive)
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if field.alias in sensitive or str(field.validation_alias) in sensitive:
                hidden.add(name)
    return {str(name): MASK if name in hidden else for_auditors(member, sensitive) for name, member in fields.items()}
