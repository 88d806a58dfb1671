"""A model for the travel example, which does as its instructions say."""

from workflow.testing import call, say

REQUEST = "Book trip T1 from Oslo to Rome."
BOOKED = ["flight held", "chat message", "card charged", "room requested"]


def model(turn):
    if turn.input != REQUEST:
        search = call("search_flights", origin="Oslo", destination="Rome")
        return say('{"flight": "AZ207", "cents": 24000}') if turn.outputs else search
    return [
        [call("wait_until", when="2001-01-01T00:00:00Z"), call("fares", input="Oslo to Rome")],
        [
            call("hold_flight", trip="T1", flight="AZ207"),
            call("charge_card", trip="T1", cents=24000),
            call("request_room", trip="T1", city="Rome"),
        ],
        say("Booked."),
    ][turn.number]
