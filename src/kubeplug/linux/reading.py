"""Reads the host's files, so that "absent" is told from "unreadable"."""

import errno
import os

from kubeplug.system.hung_reads import unless_absent as unless_absent

_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOMEM}


class Unreadable:
    """Collects errors. As a `with` block it skips the rest of the block, unless the process is out of something."""

    def __init__(self) -> None:
        self.errors: list[OSError] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, OSError) or error.errno in _EXHAUSTED:
            return False
        self.errors.append(error.with_traceback(None))
        return True

    def take(self) -> list[str]:
        """Words the errors so far, each once, and forgets them."""
        texts = [
            f"cannot read {error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
            for error in self.errors
        ]
        self.errors.clear()
        return list(dict.fromkeys(texts))


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def read_attribute(path: str) -> str:
    """Reads as `Entry.read` does, by the path that this process opens."""
    return (unless_absent(_read, path) or b"").decode(errors="replace").replace("\0", "\ufffd").strip()


def link_target(link: str) -> str:
    return unless_absent(os.readlink, link) or ""


def names_in(directory: str) -> list[str]:
    return unless_absent(os.listdir, directory) or []


def as_text(name: str) -> str:
    """Spells out the bytes of a file's name that are not UTF-8, so that it can be stored and sent."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
