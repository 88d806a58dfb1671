import openai
import pytest

from workflow.testing import ScriptedServer, say


@pytest.fixture
def server():
    with ScriptedServer([say("done")]) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.base_url, api_key="sk-mine", max_retries=0) as client:
        yield client
