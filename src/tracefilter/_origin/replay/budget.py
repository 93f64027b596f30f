"""The time that a replay may take, and telling a waiting user that it goes on."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner

from ..._report.notes import NoOrigin, Note

_QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.1
_DOING = "Finding where the value was made"


class Unexplained(Exception):
    """No origin can be given. `note` says why, and how to get one."""

    def __init__(self, why: NoOrigin, detail: str = "") -> None:
        self.note = Note(why, detail)


class Budget:
    """A context manager around the search for one origin."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._start = time.monotonic()
        self._deadline = self._start + seconds
        self._spinner = Spinner("line", _DOING)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show_progress, daemon=True)

    def __enter__(self) -> "Budget":
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._done.set()
        self._thread.join()

    @contextlib.contextmanager
    def limited(self, seconds: float, times: float) -> Iterator[None]:
        """The block may take no more than `seconds`, and so many `times` the time so far."""
        now, deadline = time.monotonic(), self._deadline
        self._deadline = min(deadline, now + seconds + times * (now - self._start))
        try:
            yield
        finally:
            self._deadline = deadline

    def has_time(self) -> bool:
        return time.monotonic() <= self._deadline

    def tick(self, doing: str = "") -> None:
        """Called between pieces of work, since a compiled one cannot be interrupted."""
        if not self.has_time():
            raise Unexplained(NoOrigin.TIMED_OUT, f"{self._seconds:g}")
        if doing:
            self._spinner.update(text=f"{_DOING}: {doing}")

    def _show_progress(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # Stderr is closed.
            if self._done.wait(_QUIET_SECONDS) or not (sys.stderr and sys.stderr.isatty()):
                return
            with Live(
                self._spinner,
                console=Console(file=sys.stderr),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            ) as live:
                while not self._done.wait(_REFRESH_SECONDS):
                    live.refresh()
