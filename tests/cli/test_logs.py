import json
import logging
import re

import pytest

from kubeplug.daemon.logs import report_fatal, set_up_logging

log = logging.getLogger("kubeplug.test")

FORGERY = "a\n2026-01-01T00:00:00.000Z ERROR   forged\x1b[2J"


@pytest.fixture(autouse=True)
def _logging_is_put_back(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    level = logging.root.level
    yield
    logging.root.setLevel(level)


def test_text_from_outside_stays_on_its_line(capsys):
    set_up_logging("info")
    log.info("serial %s", FORGERY)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"\d{4}-\S+\.\d{3}Z INFO    serial a\\n2026.*forged\\x1b\[2J", line)


def test_json_has_one_object_a_line_with_its_extra_fields(capsys):
    set_up_logging("info", "json")
    log.error("%s", FORGERY, extra={"resource": "a.io/b"}, exc_info=ValueError("why"))
    (line,) = capsys.readouterr().err.splitlines()
    record = json.loads(line)
    assert record.pop("time").endswith("Z")
    assert record == {
        "level": "error",
        "message": FORGERY,
        "logger": "kubeplug.test",
        "resource": "a.io/b",
        "traceback": "ValueError: why",
    }


@pytest.mark.parametrize(("level", "lines"), [("all", 4), ("info", 3), ("warn", 2), ("error", 1), ("none", 0)])
def test_levels_take_generic_device_plugins_names(capsys, level, lines):
    set_up_logging("debug")
    set_up_logging(level)
    for emit in log.debug, log.info, log.warning, log.error, logging.getLogger("hpack").info:
        emit("x")
    assert len(capsys.readouterr().err.splitlines()) == lines


@pytest.mark.parametrize(("style", "expected"), [("text", "error: broken\n"), ("json", '"message": "broken"')])
def test_a_fatal_error_is_shown_even_with_the_log_off(capsys, style, expected):
    set_up_logging("none", style)
    report_fatal("broken")
    assert expected in capsys.readouterr().err
