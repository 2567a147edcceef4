"""The program of a local worker. It ends when its standard input closes, so it never outlives the driver.

Its arguments are the modules to import while the scheduler starts, and perhaps --verbose before them. Then it reads
one line of settings.
"""

import asyncio
import importlib
import json
import os
import shutil
import sys
import threading
from typing import Any

from cascade_dask.executor.logs import show_logs

_DRIVER_END_S = 1.0
"""How long after its scheduler's sockets a dying driver's pipe may close."""


async def _serve(settings: dict[str, Any]) -> None:
    from distributed import Worker

    worker = Worker(
        settings["scheduler"],
        host="127.0.0.1",
        nthreads=1,
        resources=settings["resources"],
        memory_limit=0,
        dashboard=False,
        dashboard_address="127.0.0.1:0",
        local_directory=settings["scratch"],
    )
    async with worker:
        await worker.finished()


def _end_with_driver(scratch: str, driver_has_ended: threading.Event) -> None:
    # Not through sys.stdin, whose lock a child forked by the detector would inherit and wait on.
    while os.read(0, 1):
        pass
    driver_has_ended.set()
    shutil.rmtree(scratch, ignore_errors=True)  # A driver that was killed could not, and it may hold a whole image.
    os._exit(0)


def main() -> None:
    for arg in sys.argv[1:]:
        if arg == "--verbose":
            show_logs()
        else:
            importlib.import_module(arg)
    if line := sys.stdin.readline():
        settings = json.loads(line)
        driver_has_ended = threading.Event()
        watcher = threading.Thread(target=_end_with_driver, args=(settings["scratch"], driver_has_ended), daemon=True)
        watcher.start()
        try:
            asyncio.run(_serve(settings))
        finally:
            # A killed driver takes its scheduler with it, and the worker may notice that first.
            if driver_has_ended.wait(_DRIVER_END_S):
                watcher.join()


if __name__ == "__main__":
    main()
