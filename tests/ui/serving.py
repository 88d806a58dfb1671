"""The page on a real socket, and a browser to read it. Scripts use these too."""

import html
import re
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

import uvicorn

from tests.support import require
from workflow import Operator
from workflow.testing import SettableClock
from workflow.ui.pages import application
from workflow.ui.server import behind_token, listen

# The browser is to talk to the page and to nothing else.
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@dataclass
class Reply:
    status: int
    headers: object
    body: str

    def section(self, id):
        """Its words, without the markup."""
        markup = re.search(rf'<section id="{id}"[^>]*>(.*?)</section>', self.body, re.DOTALL)[1]
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())

    def all(self, pattern):
        return [html.unescape(found) for found in re.findall(pattern, self.body)]

    @property
    def commands(self):
        marked_up = re.findall("<code>(<span>workflow.*?)</code>", self.body)
        return [html.unescape(re.sub("</?span[^>]*>", "", line)) for line in marked_up]

    @property
    def listed(self):
        return self.all(r'<tr[^>]*>\s*<td><a class="id" href="[^"]*">([^<]*)')

    def link(self, label):
        return next(iter(self.all(f'href="([^"]*)">{label}</a>')), None)


@dataclass
class Site:
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def ask(self, path, method="GET", **headers):
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path.partition("#")[0], headers=headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())

    def get(self, path):
        reply = self.ask(path)
        assert reply.status == 200, (path, reply.body)
        return reply


@contextmanager
def serving(url, hours_later=0, token=None):
    with Operator(url) as operator, listen(0) as listener:
        store = operator.open()
        store.clock = SettableClock()
        store.clock.advance(3600 * hours_later)
        app = behind_token(application(store), token) if token else application(store)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
        site, thread = Site(listener.getsockname()[1]), threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield site
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = require("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_OFFLINE) as browser:
        yield browser
