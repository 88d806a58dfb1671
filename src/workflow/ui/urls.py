"""The desk's addresses, under whichever prefix it is mounted at."""

from dataclasses import dataclass
from urllib.parse import quote, urlencode

from starlette.requests import Request


@dataclass(frozen=True, slots=True)
class Urls:
    prefix: str

    @classmethod
    def of(cls, request: Request) -> "Urls":
        return cls(quote(request.scope.get("root_path", "").rstrip("/")))

    def __call__(self, path: str, /, **parameters: object) -> str:
        query = urlencode({name: value for name, value in parameters.items() if value})
        return f"{self.prefix}{path}?{query}" if query else self.prefix + path

    def task(self, id: str, /, **parameters: object) -> str:
        # A browser takes these two for folders, however they are spelled.
        if id in (".", ".."):
            return self("/tasks/", id=id, **parameters)
        return self(f"/tasks/{quote(id, safe='')}", **parameters)

    def operation(self, id: str, /, **parameters: object) -> str:
        return self(f"/operations/{quote(id, safe='')}", **parameters)
