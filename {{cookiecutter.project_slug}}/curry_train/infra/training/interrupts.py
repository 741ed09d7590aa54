"""SIGTERM, Ctrl-C and a launcher's call to requeue, put off until the loop has finished its step and saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..core.world import World

SIGNAL_EXIT_BASE = 128  # the shell's convention: a process ended by signal n exits with 128 + n
ECHO_SECONDS = 2  # torchrun passes on a signal that its workers have had already
STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
# Before a job's time limit, submitit's handler of this signal queues the job again and exits. Windows has none.
REQUEUE_SIGNALS = [signal.SIGUSR2] if hasattr(signal, "SIGUSR2") else []


@dataclass
class Interrupts:
    world: World
    received: int | None = None
    received_at: float = 0.0
    requeue_signal: int | None = None

    def note(self, number: int, _frame: object) -> None:
        if number in REQUEUE_SIGNALS:
            self.requeue_signal = number
        if self.received is None:
            self.received = number
            self.received_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.received_at > ECHO_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C stops a step that hangs

    def any_received(self) -> bool:
        """By any rank, since they have to stop after the same step."""
        return self.world.any(self.received is not None)

    @property
    def exit_code(self) -> int:
        return SIGNAL_EXIT_BASE + (self.received or signal.SIGTERM)


@contextmanager
def interrupts_deferred(world: World) -> Iterator[Interrupts]:
    interrupts = Interrupts(world)
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        handled = [number for number in REQUEUE_SIGNALS if callable(signal.getsignal(number))]
        for number in STOP_SIGNALS + handled:
            handlers[number] = signal.signal(number, interrupts.note)
    try:
        yield interrupts
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if interrupts.requeue_signal:
            signal.raise_signal(interrupts.requeue_signal)
