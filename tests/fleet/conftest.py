"""A small API server that pages, selects by fields and refuses, and the commands pointed at it."""

import json
import threading
from contextlib import suppress
from functools import reduce
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from click.testing import CliRunner

from kubeplug.cli.main import main
from tests.cluster_api.test_http import write_kubeconfig

PAGE = 2


class Server(ThreadingHTTPServer):
    daemon_threads = False  # So that closing waits for them.
    request_queue_size = 64  # A command opens its lists at once, and a dropped connection waits a second.

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.tokens = [], []
        self.refusals = {}
        """A status by plural, or by `all PLURAL` for across namespaces."""
        self.later_pages, self.interrupted = None, set()
        """A status with which each page but the first is refused once."""

    def answer(self, path, query):
        parts = path.partition("/v1/")[2].split("/")
        namespace = parts[1] if parts[0] == "namespaces" and len(parts) > 2 else None
        plural, *name = parts[2:] if namespace else parts
        if code := self.refusals.get(plural) or (not namespace and self.refusals.get(f"all {plural}")):
            return code, {"message": "refused"}
        if not plural:
            return 404, {}
        wanted = dict(term.split("=") for term in query.get("fieldSelector", "").split(",") if term)
        wanted |= ({"metadata.namespace": namespace} if namespace else {}) | (
            {"metadata.name": name[0]} if name else {}
        )
        items = [
            body
            for body in self.objects
            if plural in (body["kind"].lower() + "s", body["kind"].lower() + "es")
            and all(reduce(dict.get, key.split("."), body) == value for key, value in wanted.items())
        ]
        if name:
            return (200, items[0]) if items else (404, {"details": {"name": name[0]}})
        assert int(query["limit"]) <= 500
        if self.later_pages and (token := query.get("continue", "")).isdecimal():
            is_first_try = (path, token) not in self.interrupted
            self.interrupted.add((path, token))
            if self.later_pages == 410 or is_first_try:
                return self.later_pages, {"metadata": {"continue": f"+{token}"}}
        end = int(query.get("continue", 0)) + PAGE
        return 200, {"items": items[end - PAGE : end], "metadata": {"continue": str(end) if items[end:] else ""}}


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        # A command that is refused one list drops its others. The traceback would land in that command's output.
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.tokens.append(self.headers["Authorization"])
        code, body = self.server.answer(url.path, dict(parse_qsl(url.query)))
        self.send_response(code)
        if code == 429:
            self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Server() as server:
        write_kubeconfig(tmp_path / "config", server.url, {"token": "secret"})
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        thread = threading.Thread(target=server.serve_forever, args=[0.005])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def run(server):
    def invoke(*words, status=0, command=main):
        result = CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        if status == 0 and "json" not in words:
            assert all(len(line) <= 80 and line.isprintable() for line in result.output.split("\n")), result.output
        return result.output

    return invoke
