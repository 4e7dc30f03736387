"""The process behind one R process: `python -m jaxgibbs.clients.r.server FOLDER PID`.

R writes `request` in the private folder and sends `r` down standard input, then waits for `reply` to appear. Other
bytes only test that the pipe is alive. The process ends at `q`, at the end of its input, or when R has gone.
It is not R's child, so it leaves its own number in `pid`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from pathlib import Path

from jaxgibbs.clients.r import serialization
from jaxgibbs.clients.r.calls import Calls

_WATCH_SECONDS = 0.5
_MOST_FILES = 4096  # R has at most that many connections


def _listen(requests: threading.Semaphore) -> None:
    """Nothing here needs saving, and only `_exit` can stop a compilation."""
    while (received := os.read(0, 2**16)) and b"q" not in received:
        if b"r" in received:
            requests.release()
    os._exit(0)


def _watch(pid: int) -> None:
    """R's forks and workers inherit the pipe, so R's death need not close it."""
    with contextlib.suppress(OSError):
        while True:
            os.kill(pid, 0)
            time.sleep(_WATCH_SECONDS)
    os._exit(0)


def _show(folder: Path, stage: str, share: float) -> None:
    with contextlib.suppress(OSError):  # Windows refuses while R reads the file
        (folder / "progress.part").write_text(f"{stage}\n{share}\n")
        os.replace(folder / "progress.part", folder / "progress")


def serve(folder: Path, pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C to both, and R decides what follows
    os.closerange(3, _MOST_FILES)  # R's own files and pipes, whose closing others may wait for
    (folder / "pid").write_text(f"{os.getpid()}\n")
    requests, calls = threading.Semaphore(0), Calls(functools.partial(_show, folder))
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    if os.name == "posix":
        threading.Thread(target=_watch, args=(pid,), daemon=True).start()
    while requests.acquire():
        with (folder / "request").open("rb") as request, (folder / "reply.part").open("wb") as reply:
            serialization.write(reply, calls.answer(serialization.read(request)))
        os.replace(folder / "reply.part", folder / "reply")


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]))
