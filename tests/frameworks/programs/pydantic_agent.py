from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel

from workflow import Ledger

from .shop import LOG, MODEL, bare_refund, refund


def main(prompt, guarded):
    function = Ledger([refund], LOG).wrap(refund) if guarded else bare_refund
    return Agent(OpenAIResponsesModel(MODEL), tools=[function]).run_sync(prompt).output
