"""The grammar of JAGS's commands, one to a line."""

from __future__ import annotations

import re
from dataclasses import dataclass

from jaxgibbs.errors import ModelError, closest

_FILE = r"""<?(?:"[^"]*"|'[^']*'|[^\s,"'<>()]+)>?"""
_NODE = r"[A-Za-z][\w.]*(?:\s*\[[\d\s,:]*\])?"
_COUNT = r"[0-9]{1,15}"
_ARGUMENTS = {"FILE": _FILE, "NAME": _FILE, "NODE": _NODE, "NODE|*": rf"\*|{_NODE}", "N": _COUNT, "TEXT": ".*", "": ""}
_ARGUMENTS["NAME on|off"] = rf"{_FILE}\s+(?:on|off)"
_OPTIONS = {"nchains": _COUNT, "chain": _COUNT, "by": _COUNT, "thin": _COUNT, "type": r"\w+", "stem": _FILE}

# Each command's words, its argument, and the options that may follow a comma.
_FORMS: dict[str, tuple[str, ...]] = {
    "model in": ("FILE",),
    "model clear": ("",),
    "data in": ("FILE",),
    "data to": ("FILE",),
    "data clear": ("",),
    "compile": ("", "nchains"),
    "parameters in": ("FILE", "chain"),
    "inits in": ("FILE", "chain"),
    "parameters to": ("FILE", "chain"),
    "initialize": ("",),
    "samplers to": ("FILE",),
    "adapt": ("N", "by"),
    "forceadapt": ("N", "by"),
    "autoadapt": ("N", "by"),
    "update": ("N", "by"),
    "monitor set": ("NODE", "thin", "type"),
    "monitor clear": ("NODE", "type"),
    "monitor": ("NODE", "thin", "type"),
    "monitors to": ("FILE", "type"),
    "coda": ("NODE|*", "stem"),
    "load": ("NAME",),
    "unload": ("NAME",),
    "list modules": ("",),
    "list factories": ("", "type"),
    "set factory": ("NAME on|off", "type"),
    "set seed": ("N",),
    "cd": ("FILE",),
    "pwd": ("",),
    "dir": ("",),
    "run": ("FILE",),
    "system": ("TEXT",),
    "exit": ("",),
}
_SYNONYMS = {"inits in": "parameters in", "monitor set": "monitor", "autoadapt": "adapt"}
_PIECE = re.compile(r"""("[^"]*"|'[^']*')|#.*|/\*.*?(?:\*/|(?P<open>$))""")


@dataclass(frozen=True)
class Command:
    words: str
    argument: str  # without quotes
    options: dict[str, str]


class Reader:
    """Takes lines in order, as a comment may run over several."""

    def __init__(self) -> None:
        self._in_comment = False

    def command(self, line: str) -> Command | None:
        line = ("/* " if self._in_comment else "") + line.rstrip("\r\n")
        self._in_comment = any(piece["open"] is not None for piece in _PIECE.finditer(line))
        line = _PIECE.sub(lambda piece: piece[1] or " ", line).strip()
        return _parse(line) if line else None


def _parse(line: str) -> Command:
    begun = []
    for words, (argument, *allowed) in _FORMS.items():
        if not (head := re.match(words.replace(" ", r"\s+") + r"(?![\w.])\s*", line)):
            continue
        begun.append(words)
        option = "|".join(rf"{name}\s*\(\s*(?:{_OPTIONS[name]})\s*\)" for name in allowed) or "(?!)"
        if rest := re.fullmatch(rf"({_ARGUMENTS[argument]})((?:[\s,]*+(?:{option}))*+)", line[head.end() :]):
            options = {name: _unquoted(value) for name, value in re.findall(rf"(\w+)\s*\(\s*({_FILE})", rest[2])}
            return Command(_SYNONYMS.get(words, words), _unquoted(rest[1]), options)
    near = begun[0] if begun else closest(" ".join(line[:40].split()[:2]), _FORMS) or closest(line.split()[0], _FORMS)
    remedy = f"The form is: {_usage(near)}" if near else f"The commands are {', '.join(_FORMS)}."
    raise ModelError(f"syntax error in the command {line[:100]!r}", None, remedy)


def _unquoted(text: str) -> str:
    text = text.removeprefix("<").removesuffix(">")
    return text[1:-1] if text.startswith(('"', "'")) else text


def _usage(words: str) -> str:
    argument, *options = _FORMS[words]
    shown = [f"[, {name}({'N' if _OPTIONS[name] == _COUNT else name.upper()})]" for name in options]
    return " ".join(filter(None, [words, argument, *shown]))
