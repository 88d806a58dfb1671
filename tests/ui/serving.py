"""The page on a real socket, and a browser to read it. Scripts use these too."""

import html
import re
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from html.parser import HTMLParser
from http.client import HTTPConnection
from urllib.parse import urlencode

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support import require
from workflow import Operator
from workflow.testing import SettableClock
from workflow.ui.access import Access
from workflow.ui.app import application
from workflow.ui.server import behind_token, listen, on_this_machine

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
class Form:
    action: str
    fields: dict  # as they would be sent if nothing were typed
    choices: list


class _Forms(HTMLParser):
    def __init__(self, body):
        super().__init__()
        self.found, self._form, self._open = [], None, None
        self.feed(body)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form" and given.get("method") == "post":
            self._form = Form(given["action"], {}, [])
            self.found.append(self._form)
        elif self._form and tag == "button" and "name" in given:
            self._form.choices.append(given["value"])
        elif self._form and tag == "input" and (given.get("type") != "checkbox" or "checked" in given):
            self._form.fields[given["name"]] = given.get("value", "")
        elif tag in ("textarea", "select"):
            self._name = given["name"]
        if self._form and (tag == "textarea" or "selected" in given):
            self._open = self._name

    def handle_data(self, data):
        if self._open:
            self._form.fields[self._open], self._open = data.removeprefix("\n").replace("\n", "\r\n"), None

    def handle_endtag(self, tag):
        self._form = None if tag == "form" else self._form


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
    def forms(self):
        return _Forms(self.body).found

    @property
    def heading(self):
        return " ".join(html.unescape(re.sub("<[^>]*>", "", re.search("<h1.*?</h1>", self.body, re.DOTALL)[0])).split())

    @property
    def listed(self):
        return self.all(r'<tr[^>]*>\s*<td><a class="id" href="[^"]*">([^<]*)')

    def link(self, label):
        return next(iter(self.all(f'href="([^"]*)">{label}</a>')), None)


@dataclass
class Site:
    port: int
    user: str | None = None

    def for_user(self, name):
        return Site(self.port, name)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def ask(self, path, method="GET", body=None, **headers):
        headers = ({"Cookie": f"user={self.user}"} if self.user else {}) | headers
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path.partition("#")[0], body, headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())

    def get(self, path):
        reply = self.ask(path)
        assert reply.status == 200, (path, reply.body)
        return reply

    def post(self, form, choice, headers=(), **typed):
        """Send a form as a browser would, and follow where that leads."""
        body = urlencode(form.fields | {"choice": choice} | typed)
        sent = {"Content-Type": "application/x-www-form-urlencoded", "Origin": self.url} | dict(headers)
        reply = self.ask(form.action, "POST", body, **sent)
        return self.get(reply.headers["Location"]) if reply.status == 303 else reply

    def decide(self, form, choice, **typed):
        """Send a form, and say yes if the desk asks once more."""
        reply = self.post(form, choice, **typed)
        if reply.status == 200 and 'name="confirmed"' in reply.body:
            return self.post(reply.forms[0], choice, confirmed=choice, **typed)
        return reply


def signed_in(request):
    """Stands for a host's login."""
    return request.cookies.get("user", "ana")


def anything(user, action, task):
    return True


@contextmanager
def serving(url, hours_later=0, token=None, *, may=None, scope=None, clock=None, prefix=""):
    """The desk, on a clock of the test's."""
    with Operator(url) as operator:
        store = operator.open()
        store.clock = clock or SettableClock()
        store.clock.advance(3600 * hours_later)
        app = on_this_machine(application(store, Access(signed_in, may, scope)))
        app = Starlette(routes=[Mount(prefix, app)]) if prefix else app
        with hosting(behind_token(app, token) if token else app) as site:
            yield site


@contextmanager
def hosting(app):
    with listen(0) as listener:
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
