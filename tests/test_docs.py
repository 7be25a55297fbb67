"""The manual's links lead somewhere, and its commands, configs and drivers are accepted."""

import asyncio
import re
import shlex
from contextlib import aclosing
from pathlib import Path

import click
import pytest
import yaml

from benchmarks import chart
from kubeplug import Driver
from kubeplug.cli.main import main
from kubeplug.config.drivers import load_drivers
from kubeplug.config.settings import Flags, load_settings
from kubeplug.plugin.discover_once import discover_once

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(language, containing=""):
    return [
        pytest.param(match[2], id=f"{page.relative_to(ROOT)}:{text.count(chr(10), 0, match.start()) + 1}")
        for page in PAGES
        for text in [page.read_text()]
        for match in FENCE.finditer(text)
        if match[1] == language and re.search(containing, match[2], re.MULTILINE)
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_manual_lists_every_metric_and_no_other():
    name = r"\b(?:kubeplug|generic_device_plugin)_\w+"
    source = "".join(path.read_text() for path in ROOT.glob("src/kubeplug/daemon/monitoring/*.py"))
    listed = re.findall(name, (ROOT / "docs/observability.md").read_text())
    assert {each.removesuffix("_total") for each in listed} == set(re.findall(f'"({name})"', source))


@pytest.mark.parametrize("script", blocks("sh", r"(^|sudo |/|-- )kubeplug [a-z]"))
def test_commands_have_only_options_that_exist(script):
    lines = re.findall(r"(?:^|sudo |bin/|-- )kubeplug ([a-z].*)", script.replace("\\\n", " "), re.MULTILINE)
    for line in lines:
        words, command = shlex.split(line.partition(" | ")[0], comments=True), main
        while isinstance(command, click.Group) and words and not words[0].startswith("-"):
            command = command.get_command(click.Context(command), words.pop(0))
            assert command, line
        command.make_parser(click.Context(command)).parse_args(words)


@pytest.mark.parametrize("text", blocks("yaml"))
def test_yaml_parses_and_a_config_loads_without_a_warning(text, tmp_path, caplog):
    document = next(yaml.load_all(text, yaml.BaseLoader), None) or {}
    config = document.get("config", document) if isinstance(document, dict) else {}
    if config.keys() & {"devices", "drivers", "version"} and ".py:" not in text:
        (tmp_path / "config.yaml").write_text(text if config is document else yaml.dump(config))
        assert load_drivers(load_settings(Flags(config=tmp_path / "config.yaml"))).failures == []
    assert caplog.text == ""


@pytest.mark.parametrize("source", blocks("python", r"\(Driver(\[Options\])?\):"))
async def test_a_driver_finds_its_device(source, tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/fpga0").touch()
    names = {}
    exec(source, names)
    (cls,) = (value for value in names.values() if isinstance(value, type) and Driver in value.__bases__)
    found = await discover_once([(cls(host_root=tmp_path), "device-plugin")])
    assert found.problems == []
    assert [device.edits.nodes[0].host_path for _, device in found.devices] == ["/dev/fpga0"]


def test_the_chart_shows_the_tables_figures():
    page = chart.PAGE.read_text()
    assert [len(measures) > 4 for _, measures in chart.ratios(page)] == [True] * 3
    assert chart.CHART.read_text() == chart.draw(page), "run `python -m benchmarks.chart`"


async def test_the_manuals_updater_follows_a_device_with_no_discovery(tmp_path):
    (source,) = (block.values[0] for block in blocks("python", r"Updater\(\)"))
    exec(source, names := {})
    (tmp_path / "dev").mkdir()
    driver = names["Cards"](host_root=tmp_path)
    async with asyncio.timeout(20), aclosing(driver.changes()) as changes:
        assert await anext(changes) is None
        assert list(driver.discover()) == []
        (tmp_path / "dev/dsp0").touch()
        (device,) = (await anext(changes)).devices
    assert (device.resource, device.id) == ("example.com/dsp", "dsp0")
