"""kubeplug as it was at a revision, from git's history, on this environment's dependencies."""

import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


class NoSuchRevision(Exception):
    pass


@dataclass(frozen=True)
class Revision:
    tree: Path

    @property
    def env(self):
        """With these variables, Python imports this revision's package."""
        return {"PYTHONPATH": str(self.tree / "src")}

    @property
    def python(self):
        return "env", *(f"{name}={value}" for name, value in self.env.items()), sys.executable

    @property
    def kubeplug(self):
        return *self.python, "-m", "kubeplug"


TODAY = Revision(CHECKOUT)


def install(revision, directory):
    """Unpacks the whole tree into `directory`, with the metadata that pip would add."""
    command = "git", "-C", CHECKOUT, "archive", "--end-of-options", revision
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        fix = "use a clone with its whole history, as after `git fetch --unshallow`"
        raise NoSuchRevision(f"git finds no revision {revision} in {CHECKOUT}; {fix}") from error
    subprocess.run(["tar", "-xC", directory], input=archive, check=True)
    project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    (metadata := directory / f"src/kubeplug-{project['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: kubeplug\nVersion: {project['version']}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file)
    return Revision(directory)
