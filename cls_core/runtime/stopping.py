"""Holds back a signal or an error while a library that cannot bear one, such as Ray, is at work."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cls_core.runtime.cli import interruption


class Stopping:
    """`stop` is the first thing that was held back."""

    stop: BaseException | None = None

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.stop = self.stop or error

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Raises at the end, or at a second signal."""

        def note(signal_number: int, _frame: Any) -> None:
            if self.stop:
                raise self.stop
            self.stop = interruption(signal_number)

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            if self.stop:
                raise self.stop
