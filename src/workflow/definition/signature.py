"""A tool's signature as other frameworks should see it."""

import inspect
from collections.abc import Mapping
from functools import reduce
from operator import or_
from types import UnionType
from typing import Any, Union, get_args, get_origin

from workflow.ledger.waits import Pending, Sleep


def outward_signature(
    parameters: list[inspect.Parameter], annotations: Mapping[str, Any], returned: Any
) -> inspect.Signature:
    """`annotations` are resolved, and name the parameters that a caller gives."""
    given = [each.replace(annotation=annotations[each.name]) for each in parameters if each.name in annotations]
    members = get_args(returned) if get_origin(returned) in (Union, UnionType) else (returned,)
    results = [member for member in members if member not in (Pending, Sleep)]
    if len(results) < len(members):  # a caller never gets those
        returned = reduce(or_, results) if results else inspect.Signature.empty
    return inspect.Signature(given, return_annotation=returned)
