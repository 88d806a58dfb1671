"""Commands to copy. Each means the same on a page, in a terminal, on the clipboard and in a shell."""

import shlex
from collections.abc import Sequence


def command_line(name: str, options: Sequence[str], ids: Sequence[str]) -> str:
    return " ".join(command_words(name, options, ids))


def command_words(name: str, options: Sequence[str], ids: Sequence[str]) -> list[str]:
    """Each is quoted for a shell."""
    words = [*options, "--", *ids] if any(id.startswith("-") for id in ids) else [*ids, *options]
    return ["workflow", name, *map(_quoted, words)]


def _quoted(word: str) -> str:
    """A character that cannot be seen is spelled as its bytes, in the quotes that bash and zsh read that way."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = (each if each.isprintable() and each not in "'\\!" else _bytes(each) for each in word)
    return f"$'{''.join(spelled)}'"


def _bytes(character: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))
