"""A real LiteLLM proxy, in front of a server that is made to speak only Chat Completions."""

import json
import os
import re
import subprocess
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.request import Request, urlopen

from tests.support.waiting import eventually

KEY = "sk-local-test-proxy-0123456789abcdef"
# It would otherwise fetch each of these lists as it starts.
_LISTS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
_OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in _LISTS} | {
    "LITELLM_TELEMETRY_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
}


class _ChatOnly(BaseHTTPRequestHandler):
    """llama.cpp has a Responses API of its own, which the proxy must not get to use."""

    def do_POST(self):
        if self.path != "/chat/completions":
            return self.send_error(404)
        body = self.rfile.read(int(self.headers["content-length"]))
        with urlopen(Request(self.server.upstream + self.path, body, {"content-type": "application/json"})) as reply:
            self.send_response(reply.status)
            self.send_header("content-type", reply.headers["content-type"])
            self.end_headers()
            self.wfile.writelines(reply)

    def log_message(self, *_):
        pass


@contextmanager
def proxy(program, upstream, model, folder):
    """Yields its base URL."""
    with ExitStack() as stack:
        relay = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _ChatOnly))
        relay.upstream = upstream.rstrip("/")
        Thread(target=relay.serve_forever, daemon=True).start()
        stack.callback(relay.shutdown)
        target = {"model": f"openai/{model}", "api_base": f"http://127.0.0.1:{relay.server_port}", "api_key": "unused"}
        config = {
            "model_list": [{"model_name": model, "litellm_params": target | {"use_chat_completions_api": True}}],
            "general_settings": {"master_key": KEY},
        }
        (folder / "litellm.yaml").write_text(json.dumps(config))
        command = [program, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", "0"]
        environment = {"PATH": os.environ["PATH"], "HOME": str(folder)} | _OFFLINE
        log = stack.enter_context((folder / "litellm.log").open("w"))
        process = stack.enter_context(subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))
        stack.callback(process.kill)

        def address():
            said = (folder / "litellm.log").read_text()
            assert process.poll() is None, said
            return re.search(r"running on (http://127\.0\.0\.1:\d+)", said)

        yield f"{eventually(address, 300)[1]}/v1"
