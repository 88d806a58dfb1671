"""The days that a page is asked about: its parameters `since` and `until`, in UTC."""

from datetime import UTC, date, datetime

from workflow.audit.causes import Period
from workflow.audit.spending import DAY
from workflow.common.errors import InputError
from workflow.ui.visit import Visit

DEFAULT_DAYS = 7
# Each is a row of a table.
MAX_DAYS = 366


def start_of_today(visit: Visit) -> float:
    return visit.now.at // DAY * DAY


def given_period(visit: Visit) -> Period:
    """It takes in all of the day `until`."""
    start, last = _start_of(visit, "since"), _start_of(visit, "until")
    return Period(start, None if last is None else last + DAY)


def shown_days(visit: Visit) -> range:
    """The start of each day that is asked for, or else of the last week's."""
    given = given_period(visit)
    end = start_of_today(visit) + DAY if given.end is None else given.end
    start = end - DEFAULT_DAYS * DAY if given.start is None else given.start
    if not 0 < end - start <= MAX_DAYS * DAY:
        raise InputError(f"Choose 1 to {MAX_DAYS} days, with the first no later than the last.")
    return range(int(start), int(end), DAY)


def _start_of(visit: Visit, key: str) -> float | None:
    if (value := visit.name(key)) is None:
        return None
    try:
        day = date.fromisoformat(value)
    except ValueError:
        day = date.min
    if day.year < 1970:
        raise InputError(f"The value of {key} must be a day from 1970 on, such as 2026-03-31, not {value}.")
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()
