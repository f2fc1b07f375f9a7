"""A child process that answers requests, and that may hang or abort without taking its parent along."""

import contextlib
import faulthandler
import json
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

_ANSWER = "\x1eanswer "  # marks the answer among whatever else the child prints
_GRACE_SECONDS = 20.0  # for the child to start, and to exit
_KEPT_LINES = 40  # of each end of the output: an abort gives its reason first, and Python last


class WorkerError(Exception):
    """The child gave no answer, and has been ended. The message has its output."""


def serve(answer: Callable[[str], Any]) -> None:
    """The child's loop. Past a time limit it prints its stacks and exits, even if its parent is gone."""
    faulthandler.enable()
    for line in sys.stdin:
        request, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)
        print(_ANSWER + json.dumps(answer(request)), flush=True)
        faulthandler.cancel_dump_traceback_later()
    faulthandler.dump_traceback_later(_GRACE_SECONDS, exit=True)


class Worker:
    """Runs `command`, which must call `serve`. A child starts on demand, and only once the last one has ended."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._child: subprocess.Popen[str] | None = None

    def ask(self, request: str, seconds: float) -> Any:
        """The child's answer, as JSON returns it. Raises `WorkerError` if it takes over `seconds` or dies."""
        child = self._child or self._start()
        assert child.stdin
        start, output = time.monotonic(), _Output()
        with contextlib.suppress(OSError):  # the child is dead, and its output says why
            print(json.dumps([request, seconds]), file=child.stdin, flush=True)
        with contextlib.suppress(queue.Empty):
            while (left := start + seconds + _GRACE_SECONDS - time.monotonic()) > 0:
                if (line := self._lines.get(timeout=left)) is None:
                    break
                if _ANSWER in line:
                    return json.JSONDecoder().raw_decode(line.partition(_ANSWER)[2])[0]
                output.add(line)
        is_late = time.monotonic() - start >= seconds
        self.stop(at_once=is_late)
        problem = f"no result within {seconds:g} s" if is_late else f"its process ended with status {child.returncode}"
        raise WorkerError(f"{problem}\n{output}".rstrip())

    def stop(self, *, at_once: bool = False) -> None:
        """Ends the child, if there is one. Unless `at_once`, it may first close its device in good order."""
        child, self._child = self._child, None
        if child is None:
            return
        assert child.stdin
        with contextlib.suppress(OSError):
            child.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0 if at_once else _GRACE_SECONDS)
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver outlives a kill
            child.wait(_GRACE_SECONDS)

    def _start(self) -> "subprocess.Popen[str]":
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(self._child.stdout, self._lines), daemon=True).start()
        return self._child


def _forward(pipe: Any, lines: "queue.SimpleQueue[str | None]") -> None:
    with pipe:
        for line in pipe:
            lines.put(line)
    lines.put(None)


class _Output:
    """The first and the last lines of what a child printed."""

    def __init__(self) -> None:
        self._first: list[str] = []
        self._last: deque[str] = deque(maxlen=_KEPT_LINES)
        self._count = 0

    def add(self, line: str) -> None:
        (self._first if self._count < _KEPT_LINES else self._last).append(line)
        self._count += 1

    def __str__(self) -> str:
        gap = ["...\n"] if self._count > 2 * _KEPT_LINES else []
        return "".join([*self._first, *gap, *self._last])
