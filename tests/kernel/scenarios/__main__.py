"""Runs the named scenarios in the guest. Each leaves the hardware as the next can use it, and fails alone."""

import asyncio
import importlib
import logging
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.kernel.scenarios import common

if not Path("/.guest").is_dir():
    sys.exit("this unplugs hardware, so it runs only in tests/kernel/guest")
sys.stdout = sys.stderr  # The real one is for reports.
for name in sys.argv[1:]:
    common.scenario, started = name, time.monotonic()
    logging.basicConfig(level=logging.INFO, format="%(relativeCreated)6d %(name)s: %(message)s", force=True)
    try:
        with tempfile.TemporaryDirectory() as directory:
            if coroutine := importlib.import_module(f"{__package__}.{name}").main(Path(directory)):
                asyncio.run(coroutine)
    except Exception:
        traceback.print_exc()
        common.report("failure", log=traceback.format_exc(limit=-5))
    print(f"{name} took {time.monotonic() - started:.0f} s")
