"""What the fuzzer and the quick tests know of one parser."""

import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kubeplug.errors import KubeplugError
from tests.fuzz.mutation import Mutator

PROJECT = Path(__file__).parents[2]
PARSERS = {}


@dataclass
class Parser:
    name: str
    """`TARGET.PARSER`. The parsers of one target are fuzzed together."""
    read: Callable[[bytes, Path], object]
    samples: Sequence[bytes]
    words: Sequence[str]
    refusal: type[Exception] | tuple[()]

    @cached_property
    def mutate(self):
        return Mutator(self.samples, self.words)

    def accepts(self, content, scratch):
        """Whether it gives a value. It raises for any error but the parser's own."""
        (directory := scratch / self.name).mkdir(exist_ok=True)
        try:
            return bool(self.read(content, directory))
        except self.refusal:
            return False


def parser(name, samples, *, words=(), refusal=KubeplugError):
    """Registers a function that reads an input, in a directory that it keeps, and returns what it made of it."""

    def register(read):
        contents = [sample.encode() if isinstance(sample, str) else sample for sample in samples]
        PARSERS[name] = Parser(name, read, contents, words, refusal)
        return read

    return register


def files(*patterns):
    return [path.read_bytes() for pattern in patterns for path in sorted(PROJECT.glob(pattern))]


def documented_yaml():
    return [block for page in files("docs/*.md") for block in re.findall(rb"```yaml\n(.*?)```", page, re.DOTALL)]


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def emptied(directory):
    shutil.rmtree(directory, ignore_errors=True)
    return directory
