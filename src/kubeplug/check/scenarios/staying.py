"""Whether the plugin keeps serving while nothing is done to it."""

import time

from kubeplug.check.harness import Harness
from kubeplug.check.scenario import Suite, judge

SUITE = Suite[Harness]()

_WATCHED = 2.0


@SUITE.add(
    "plugin.keeps-serving",
    why="A plugin that crashes or drops its devices a moment after an answer leaves the next pod without them.",
    fix="Look for the cause in its last line, and in what it does in the background after a start or a call.",
)
async def keeps_serving(harness: Harness) -> str:
    since = time.monotonic()
    if not harness.lapses:
        await harness.wait(lambda: harness.process.ended or harness.missing(), _WATCHED)
        await harness.look_for_lapse()
    again = {one.resource for one in harness.node.registrations if one.time > since}
    judge(failures=harness.lapses, warnings=[f"{name} was registered again for no reason" for name in sorted(again)])
    return "it never stopped by itself"
