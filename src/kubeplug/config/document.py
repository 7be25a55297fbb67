"""Reads YAML or JSON into a tree whose scalars are still text and whose nodes know their place.

YAML's own typing would turn the USB ID `0403` into 259 and `no` into False, so types come from the schema.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from kubeplug.config.reading import MAX_BYTES as MAX_BYTES
from kubeplug.config.reading import StillOpenError, read_when_closed
from kubeplug.errors import ConfigError

log = logging.getLogger(__name__)

BRIEF_WAIT = 1.0
"""Seconds to wait for a file's writer, where there is something else to do than to wait."""

MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_DOCUMENTS = 100

_CHARACTERS_IN_A_VALUE = 64  # Longer text counts as several, or aliases could multiply it without limit.

_NO_BREAK_SPACE = "\u00a0"
_RETYPE_SPACES = "it has no-break spaces, as text from a web page does; replace them with plain ones"
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels; flatten it"
_NULLS = ("", "~", "null", "Null", "NULL")
_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(frozen=True, slots=True)
class YamlNode:
    """A scalar's text, a list or a mapping. Two are equal if they say the same, wherever they stand."""

    value: "str | list[YamlNode] | dict[str, YamlNode] | None"
    source: str = field(compare=False)
    """A file's name, a flag or a variable."""
    line: int | None = field(default=None, compare=False)
    quoted: bool = False
    is_stored: bool = field(default=False, compare=False)
    """Whether an earlier kubeplug has accepted and stored it."""

    @property
    def place(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source

    @property
    def as_list(self) -> "list[YamlNode]":
        """Its items. One value stands for a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    @property
    def entries(self) -> "dict[str, YamlNode]":
        """Its keys and values. What is no mapping has none."""
        return self.value if isinstance(self.value, dict) else {}

    def require_mapping(self, path: str) -> "dict[str, YamlNode]":
        if isinstance(self.value, str | list):
            flags = (re.match(r"--?(\w[-\w]{0,60})=([-\w.,]{1,60})\Z", str(item.value)) for item in self.as_list)
            example = next((f" such as '{flag[1]}: {flag[2]}'" for flag in flags if flag), "")
            raise self.mismatch(path, f"expected a mapping of 'key: value' lines{example}")
        return self.entries

    def error(self, path: str, problem: str) -> ConfigError:
        return ConfigError(": ".join(part for part in (self.place, path, problem) if part))

    def refuse(self, path: str, problem: str) -> None:
        """Raises `ConfigError` for what could be served, but should not be. What is stored only gets a warning."""
        if not self.is_stored:
            raise self.error(path, problem)
        log.warning("%s", self.error(path, problem))

    def mismatch(self, path: str, expected: str) -> ConfigError:
        shapes = {list: "a list", dict: "a mapping", type(None): "nothing"}
        return self.error(path, f"{expected}, found {shapes.get(type(self.value)) or repr(str(self.value)[:80])}")


def join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def read_document(path: Path) -> YamlNode:
    """Reads a file or a pipe for a command that serves no real pod, whose caller may keep a temporary file open."""
    content = read_when_closed(path, BRIEF_WAIT, pipes=True)
    if content.has_writer:
        log.warning("%s", StillOpenError(path))
    return parse_document(content.data, str(path))


def read_closed_document(path: Path, patience: float) -> YamlNode:
    """Reads a file that is to be served. Raises `StillOpenError` if it has a writer after `patience` seconds."""
    content = read_when_closed(path, patience)
    if content.has_writer:
        raise StillOpenError(path)
    return parse_document(content.data, str(path))


def parse_document(content: bytes, source: str) -> YamlNode:
    """Reads a file that may have only one document, not counting empty ones."""
    first = YamlNode(None, source)
    for count, document in enumerate(parse_documents(content, source), 1):
        if count > MAX_DOCUMENTS:
            raise document.error("", f"more than the limit of {MAX_DOCUMENTS} empty documents; remove the '---' lines")
        if document.value is not None:
            if first.value is not None:
                raise document.error("", "a second document starts; remove the '---' and merge them")
            first = document
    return first


def parse_documents(content: bytes, source: str) -> Iterator[YamlNode]:
    """Yields each document as it is parsed, with its lines in the whole file."""
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{source}: larger than the limit of 1 MiB; check that it is the right file")
    try:
        events = yaml.parse(content, _Parser)
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield _Builder(source, events).node(next(events), 1)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain_syntax(error, content, source)) from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{source}: not text in UTF-8, or has control characters; save it as UTF-8") from error


def document_from_data(data: object, source: str, depth: int = 1) -> YamlNode:
    """Makes the same tree from plain Python or JSON data, which has no lines."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"{source}: {_TOO_DEEP}")
    if isinstance(data, Mapping):
        return YamlNode({str(key): document_from_data(item, source, depth + 1) for key, item in data.items()}, source)
    if isinstance(data, list | tuple):
        return YamlNode([document_from_data(item, source, depth + 1) for item in data], source)
    text = str(data).lower() if isinstance(data, bool) else str(data)
    return YamlNode(None if data is None else text, source, quoted=isinstance(data, str))


def _explain_syntax(error: yaml.MarkedYAMLError, content: bytes, source: str) -> str:
    number = error.problem_mark.line + 1 if error.problem_mark else 1
    line = b"".join(content.splitlines()[number - 1 : number])
    if "Unicode character escape" in str(error.problem):
        fix = "write the character itself, since YAML has no pairs of \\u escapes"
    elif b"\t" in line[: len(line) - len(line.lstrip())]:
        fix = "indent with spaces, not tabs"
    elif _NO_BREAK_SPACE.encode() in content:
        fix = _RETYPE_SPACES
    elif line.lstrip().startswith(b"```"):
        fix = "remove the ``` lines"
    elif re.search(rb"^ *//", content, re.MULTILINE):
        fix = "start comments with '#', not '//'"
    elif "nesting depth" in str(error.problem):  # Newer parsers have a limit of their own, and look ahead.
        return f"{source}:{number}: {_TOO_DEEP}"
    else:
        fix = "check the indentation, quotes and brackets up to there"
    return f"{source}:{number}: not valid YAML or JSON: {error.problem}; {fix}"


class _Builder:
    """Builds one document from the parser's events, so that the limits apply before anything large is built."""

    def __init__(self, source: str, events: Iterator[yaml.Event]) -> None:
        self._source = source
        self._events = events
        self._anchors: dict[str, tuple[YamlNode, int, int]] = {}
        self._values = 0
        self._deepest = 0

    def node(self, event: yaml.Event, depth: int) -> YamlNode:
        assert isinstance(event, yaml.NodeEvent)
        source, line = self._source, event.start_mark.line + 1 if event.start_mark else None
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(line, f"*{event.anchor} refers to no finished anchor above; quote it if it is text")
            target, size, height = self._anchors[event.anchor]
            self._count(line, size, depth + height)
            return target
        if (tag := getattr(event, "tag", None)) and not tag.startswith("tag:yaml.org,2002:"):
            fix = "remove it, or quote it if it is text. To leave a device out, write a glob such as /dev/sd[^a]"
            raise self._error(line, f"YAML reads {tag[:80]!r} as a tag, which would be ignored; {fix}")
        values_before, deepest_before, self._deepest = self._values, self._deepest, 0
        self._count(line, 1 + len(getattr(event, "value", "")) // _CHARACTERS_IN_A_VALUE, depth)
        if isinstance(event, yaml.ScalarEvent):
            quoted = bool(event.style) or event.tag == "tag:yaml.org,2002:str"
            node = YamlNode(event.value if quoted or event.value not in _NULLS else None, source, line, quoted)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = YamlNode(list(self._children(depth)), source, line)
        else:
            node = YamlNode(self._mapping(depth), source, line)
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - values_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _error(self, line: int | None, problem: str) -> ConfigError:
        return YamlNode(None, self._source, line).error("", problem)

    def _count(self, line: int | None, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(line, _TOO_DEEP)
        if self._values > MAX_VALUES:
            raise self._error(line, f"more than the limit of {MAX_VALUES:,} values, with aliases expanded; use fewer")

    def _children(self, depth: int) -> Iterator[YamlNode]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self.node(event, depth + 1)

    def _mapping(self, depth: int) -> dict[str, YamlNode]:
        entries: dict[str, YamlNode] = {}
        bases: list[dict[str, YamlNode]] = []
        children = self._children(depth)
        for key, value in zip(children, children, strict=True):
            if not isinstance(key.value, str):
                raise key.error("", "a key must be text; is a template's {{ }} left unfilled?")
            if _NO_BREAK_SPACE in key.value and not key.quoted:
                raise key.error("", _RETYPE_SPACES)
            if key.value == "<<" and not key.quoted:
                for base in value.as_list:
                    if not isinstance(base.value, dict):
                        raise key.error("", "'<<' merges mappings; give it an alias of one")
                    bases.append(base.value)
            elif key.value in entries:
                raise ConfigError(
                    f"{key.place}: the key {key.value!r} is already on line {entries[key.value].line}; "
                    "keep one, or start a new list item with '-'"
                )
            else:
                entries[key.value] = value if value.line == key.line else replace(value, line=key.line)
        # Of several bases, the first wins.
        return {key: item for base in reversed(bases) for key, item in base.items()} | entries if bases else entries


def to_stored(node: YamlNode) -> object:
    """Returns JSON data. It keeps scalars as text, and a quoted one apart from a bare one, for a schema to type."""
    if isinstance(node.value, dict):
        return {"keys": {key: to_stored(item) for key, item in node.value.items()}}
    if isinstance(node.value, list):
        return [to_stored(item) for item in node.value]
    return {"quoted": node.value} if node.quoted else node.value


def from_stored(data: Any, source: str) -> YamlNode:
    if isinstance(data, list):
        data = [from_stored(item, source) for item in data]
    elif isinstance(data, dict) and "keys" in data:
        data = {key: from_stored(item, source) for key, item in data["keys"].items()}
    elif isinstance(data, dict):
        return YamlNode(data["quoted"], source, quoted=True, is_stored=True)
    return YamlNode(data, source, is_stored=True)
