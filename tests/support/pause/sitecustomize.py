"""Logs a run's writes, and pauses it at a chosen one. Python loads this in every process that has it on its path.

It listens to Python's audit events, so the run itself is unchanged. FAULT_AIM holds JSON with the keys:

- `out`: the run's output folder.
- `pattern`, `count`: pause at the `count`th write whose path within `out` matches; with a count of 0, never.
- `control`: a folder, in which `writes` is the log, `paused` links to the process id, and `released` ends the pause.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

AIM = json.loads(os.environ["FAULT_AIM"])
OUT, CONTROL = AIM["out"] + os.sep, Path(AIM["control"])


def written_path(event, args):
    """The path within the output folder that an event is about to write, if any.

    A file is opened under a temporary name. One in a subfolder is known by that folder, and can be caught before its
    first byte. One at the top is known only as it is renamed.
    """
    if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
        path = str(args[0])
    elif event == "os.rename":
        path = str(args[1])
    else:
        return None
    name = path.removeprefix(OUT)
    return name if name != path and (os.sep in name) == (event == "open") else None


def listen(event, args):
    name = written_path(event, args)
    if name is None:
        return
    with open(CONTROL / "writes", "a") as log:
        log.write(name + "\n")
    if AIM["count"] and re.match(AIM["pattern"], name):
        matches = re.findall(f"^{AIM['pattern']}", (CONTROL / "writes").read_text(), re.MULTILINE)
        if len(matches) >= AIM["count"]:
            pause()


def pause():
    try:
        (CONTROL / "paused").symlink_to(str(os.getpid()))
    except FileExistsError:
        return  # Only one write is paused.
    while CONTROL.exists() and not (CONTROL / "released").exists():
        time.sleep(0.01)


sys.addaudithook(listen)
