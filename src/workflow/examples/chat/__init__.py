"""A support chat on FastAPI. `python -m workflow.examples.chat` starts all of it, on a scripted model.

`support.py` is the agent that the workers run. `web.py` is the web process, which submits, watches and has the desk.
"""
