"""Clears away the unix sockets that killed processes leave."""

import os
import socket
from contextlib import suppress


def remove_if_dead(path: str | os.PathLike[str]) -> bool:
    """Removes a stream socket's file if no process is bound to it, and says whether there is no such process.

    The probe is a datagram socket, to which a live one answers that its type is wrong. A stream would be refused
    by one that is about to listen too, and would wake one that does.
    """
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            probe.connect(os.fspath(path))
    except ConnectionRefusedError:
        with suppress(OSError):
            os.unlink(path)
        return True
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
