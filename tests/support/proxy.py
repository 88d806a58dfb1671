"""A TCP proxy on loopback that can go silent: it keeps its connections open, and forwards nothing."""

import socket
import threading
from contextlib import suppress

from sqlalchemy import make_url


class Proxy:
    def __init__(self, url):
        target = make_url(url)
        self._target, self._listener = (target.host, target.port or 5432), socket.create_server(("127.0.0.1", 0))
        self.url = target.set(host="127.0.0.1", port=self._listener.getsockname()[1]).render_as_string(False)
        self._sockets, self._silenced, self._is_silent = [], set(), False

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for each in [self._listener, *self._sockets]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def go_silent(self, *, new_connections_too=False):
        self._silenced.update(self._sockets)
        self._is_silent = new_connections_too

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += [client, server]
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if not (self._is_silent or source in self._silenced):
                    sink.sendall(data)
            if source not in self._silenced:
                sink.shutdown(socket.SHUT_WR)
