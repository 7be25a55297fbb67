"""Runs a seeded schedule of faults against `kubeplug run`. See docs/soak.md."""

import asyncio
import shlex
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

import click

from kubeplug.errors import KubeplugError
from tests.soak import disk
from tests.soak.embedded import Embedded
from tests.soak.faults import DISK_KINDS, KINDS
from tests.soak.invariants import INVARIANTS, Violation
from tests.soak.real import Real
from tests.soak.rig import Options, Rig
from tests.support.revisions import NoSuchRevision

TARGETS = {"embedded": Embedded, "cluster": Real}
_SECONDS_BETWEEN_REPORTS = 30


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seed", default=Options.seed)
@click.option("--faults", type=click.IntRange(1), default=Options.faults)
@click.option("--api", type=click.Choice(["device-plugin", "dra"]), default=Options.api)
@click.option("--target", type=click.Choice(list(TARGETS)), default=Options.target)
@click.option("--kubelet-version", default=Options.kubelet_version, help="Of the embedded node.")
@click.option("--real-api-server", is_flag=True, help="Give the embedded node etcd and kube-apiserver.")
@click.option("--first-release", is_flag=True, help="Soak release 0.1.0, with the drivers that it has.")
@click.option("--skip", type=click.Choice(list(KINDS)), multiple=True, help="Leave out a kind of fault.")
@click.option("--patience", default=Options.patience, help="Seconds that a recovery may take.")
@click.option("--sabotage", type=click.Choice([*INVARIANTS, "withholding"]), help="Break an invariant on purpose.")
def main(sabotage, **given):
    options = Options(sabotage=sabotage or "", **given)
    if not options.kinds:
        raise click.UsageError("every kind of fault is skipped")
    if options.target == "embedded" and options.needs_disk and not disk.in_own_namespace():
        if not disk.can_make_namespace():
            skips = " ".join(f"--skip {kind}" for kind in DISK_KINDS)
            raise click.UsageError(f"disk faults need a mount namespace, which is refused; run as root, or add {skips}")
        disk.restart_in_own_namespace(sys.orig_argv)
    rig = Rig(TARGETS[options.target](options, Path(tempfile.mkdtemp(prefix="soak"))))
    started = time.monotonic()
    try:
        asyncio.run(_run(rig))
    except Violation as violation:
        print(f"{rig.diagnosis}\n\nVIOLATION with seed {options.seed} at {rig.step}\n{violation}")
        print(f"logs: {rig.directory}\nreplay: {replay_command(replace(options, faults=max(rig.injected, 1)))}")
        sys.exit(1)
    except (KubeplugError, NoSuchRevision) as error:
        raise click.ClickException(f"at {rig.step}: {error}") from error
    except asyncio.CancelledError:
        shutil.rmtree(rig.directory)
        sys.exit(f"stopped at {rig.step}")
    finally:
        _print_counts(rig, time.monotonic() - started)
    shutil.rmtree(rig.directory)
    print("no violation")


async def _run(rig):
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    reported = time.monotonic()

    def report():
        nonlocal reported
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            reported = time.monotonic()
            print(f"{rig.injected:,} of {rig.options.faults:,} faults", file=sys.stderr)

    await rig.run(report)


def replay_command(options):
    words = ["python", "-m", "tests.soak"]
    for name, value in asdict(options).items():
        if name in ("seed", "faults", "api", "target") or value != getattr(Options, name):
            for each in value if isinstance(value, tuple) else [value]:
                words += [f"--{name.replace('_', '-')}", *([] if each is True else [str(each)])]
    return shlex.join(words)


def _print_counts(rig, seconds):
    for kind in rig.options.kinds:
        print(f"{rig.survived[kind.name]:8,}  {kind.name}")
    print(f"{rig.survived.total():8,}  faults survived in {seconds:.0f} s, with {rig.pods_run:,} pods")
    for name, number in sorted(rig.counts.items()):
        print(f"{number:8,}  {name}")
    print(f"slowest check: {rig.slowest[0]:.2f} s, after {rig.slowest[1]}")
    faults, first, last = rig.longest_life
    names = [name for name in last if name not in ("number", "time", "modules", "open")]
    changes = ", ".join(
        f"{name} {first[name]:,} to {last[name]:,}" + " KiB" * (name in ("memory", "allocated")) for name in names
    )
    print(f"longest-lived process: {faults:,} faults; {changes}")


main()
