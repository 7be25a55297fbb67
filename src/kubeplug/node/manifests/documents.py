"""Splits a file into its manifests."""

import re
from itertools import pairwise

from kubeplug.config.document import MAX_BYTES, YamlNode, parse_document
from kubeplug.errors import ConfigError
from kubeplug.node.manifests.sections import Section

_MOST_DOCUMENTS = 64
_SEPARATOR = re.compile(rb"^---(?=\s|\Z)", re.MULTILINE)


def parse_documents(content: bytes, source: str) -> list[YamlNode]:
    """The documents of a YAML file, or the items of a List, with their lines in the whole file."""
    starts = [found.start() for found in _SEPARATOR.finditer(content)] if len(content) <= MAX_BYTES else []
    if len(starts) > _MOST_DOCUMENTS:
        raise ConfigError(f"{source}: more than the limit of {_MOST_DOCUMENTS} documents; give one Pod and its claims")
    documents = [
        parse_document(b"\n" * content.count(b"\n", 0, start) + content[start:end], source)
        for start, end in pairwise([0, *starts, len(content)])
    ]
    found = [document for document in documents if document.value is not None] or documents[:1]
    if len(found) == 1 and (top := Section(found[0], "")).text("kind") == "List":
        return [item.node for item in top.items("items")] or found
    return found
