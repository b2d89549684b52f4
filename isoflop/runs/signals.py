"""SIGTERM and Ctrl-C: leave at once, unless there is work to save first."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

SIGNALS = (signal.SIGTERM, signal.SIGINT)
# One request may arrive twice, as when a launcher passes on what its whole process group was sent.
ECHO_SECONDS = 0.5
PATIENCE_SECONDS = 1.0


class Stop:
    """The signal handler, which remembers the request."""

    def __init__(self) -> None:
        self.number = 0  # of the first signal
        self.unsaved = False  # while set, the first signal is only noted
        self.raised = False
        self._interruptible = False
        self._time = 0.0

    def __call__(self, number: int, frame: Any) -> None:
        if not self.number:
            self.number, self._time = number, time.monotonic()
            if self._interruptible or not self.unsaved:
                self.leave()
        elif time.monotonic() - self._time > ECHO_SECONDS:
            self.unsaved = False
            self.leave()

    def leave(self) -> NoReturn:
        self.raised = True
        raise KeyboardInterrupt if self.number == signal.SIGINT else SystemExit(128 + signal.SIGTERM)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """The first signal ends the block early, and the caller goes on to save."""
        try:
            self._interruptible = True
            yield
        except (KeyboardInterrupt, SystemExit):
            if not (self.number and self.unsaved):
                raise
        finally:
            self._interruptible = False


@contextmanager
def handled() -> Iterator[Stop]:
    """Handles the signals within the block, or shares the handler of an outer one. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield Stop()
        return
    before = {number: signal.getsignal(number) for number in SIGNALS}
    stop = next((handler for handler in before.values() if isinstance(handler, Stop)), Stop())
    with ExitStack() as stack:
        for number, handler in before.items():
            if handler is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.SIG_DFL if handler is None else handler)
                signal.signal(number, stop)
        stack.callback(setattr, stop, "unsaved", False)
        yield stop


@contextmanager
def enforced(farewell: str) -> Iterator[Stop]:
    """As `handled`, and ends the process if the main thread cannot answer, as while it compiles or tokenises."""
    with handled() as stop, ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            receiver, sender = socket.socketpair()
            sender.setblocking(False)
            watcher = threading.Thread(target=_watch, args=(stop, receiver, farewell), daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.enter_context(sender)
            stack.callback(sender.shutdown, socket.SHUT_WR)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno()))
            report = sys.unraisablehook

            def swallowed(lost: Any) -> None:  # raised within a finaliser or a callback of the garbage collector
                if stop.number and isinstance(lost.exc_value, KeyboardInterrupt | SystemExit):
                    stop.raised = False
                elif str(lost.exc_value) != "Event loop is closed":  # from the rest of a failed checkpoint's arrays
                    report(lost)

            stack.callback(setattr, sys, "unraisablehook", report)
            sys.unraisablehook = swallowed
        yield stop


def _watch(stop: Stop, receiver: socket.socket, farewell: str) -> None:
    """Python writes each signal's number to the socket as it arrives, whatever the main thread is doing."""
    first, since = 0, 0.0
    with receiver:
        while True:
            try:
                if not (received := receiver.recv(1)):
                    return
            except TimeoutError:
                if stop.raised or stop.unsaved:
                    continue
                break
            if signal.getsignal(received[0]) is not stop:
                continue
            if not first:
                first, since = received[0], time.monotonic()
                receiver.settimeout(PATIENCE_SECONDS)
            elif time.monotonic() - since > ECHO_SECONDS:
                break
    os.write(2, f"{farewell}\n".encode())
    os._exit(128 + first)
