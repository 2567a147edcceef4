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


def _end_with_driver(scratch: str) -> None:
    # Not through sys.stdin, whose lock a child forked by the detector would inherit and wait on.
    while os.read(0, 1):
        pass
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
        threading.Thread(target=_end_with_driver, args=(settings["scratch"],), daemon=True).start()
        asyncio.run(_serve(settings))


if __name__ == "__main__":
    main()
