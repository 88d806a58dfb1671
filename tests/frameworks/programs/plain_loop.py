"""A hand-written loop, for the frameworks that have none."""

import json

from openai import OpenAI

from .shop import MODEL

SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}, "cents": {"type": "integer"}}}


def ask(history, schema=SCHEMA):
    tools = [{"type": "function", "name": "refund", "parameters": schema, "strict": False}]
    with OpenAI() as client:
        response = client.responses.create(model=MODEL, input=history, tools=tools, store=False)
    return [item.to_dict() for item in response.output]


def loop(prompt, ask, refund):
    """`refund` takes the arguments, and gives text."""
    history = [{"role": "user", "content": prompt}]
    while (item := ask(history)[-1])["type"] == "function_call":
        output = refund(json.loads(item["arguments"]))
        history = [*history, item, {"type": "function_call_output", "call_id": item["call_id"], "output": output}]
    return item["content"][0]["text"]
