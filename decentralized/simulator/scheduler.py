"""A virtual clock, and threads that take turns on it.

Only one thread runs at a time, so a seed fixes the order of everything. A thread that has to wait runs the
events itself until some thread can go on, and hands over to that one.
"""

import heapq
import itertools
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from decentralized.algorithms.randomness import random_state, set_random_state

_TO_YIELD = 5.0  # seconds


class Thread:
    """It keeps its own of what a process would: random state, arguments, main module and folder.

    `environment` holds the variables in which it differs from the others. None is unset.
    """

    def __init__(self, environment: Mapping[str, str | None], like: "Thread | None" = None) -> None:
        self.turn = threading.Lock()
        self.turn.acquire()
        self._environment = environment
        self._saved: tuple[Any, ...] = like._saved if like else ()

    def save(self) -> None:
        self._saved = random_state(), sys.argv, sys.modules["__main__"], os.getcwd()  # noqa: PTH109 (speed)

    def restore(self) -> None:
        random, sys.argv, sys.modules["__main__"], folder = self._saved
        set_random_state(random)
        os.chdir(folder)
        for name, value in self._environment.items():
            if value is None:
                os.environ.pop(name, None)
            elif os.environ.get(name) != value:
                os.environ[name] = value


class Scheduler:
    """The thread that makes it is `main`, which has the turn outside `run`."""

    def __init__(self, variables: tuple[str, ...]) -> None:
        self.now = 0.0
        self.is_stuck = False  # a thread has kept its turn after Ctrl-C, so none gets another
        self.main = Thread({name: os.environ.get(name) for name in variables})
        self.main.save()
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._ready: deque[Thread] = deque()
        self._ending: list[threading.Thread] = []
        self._pause_at = math.inf  # on the real clock

    def at(self, time: float, action: Callable[..., object], *args: Any) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, args))

    def spawn(self, thread: Thread, function: Callable[[], object], name: str) -> None:
        def live() -> None:
            thread.turn.acquire()
            try:
                function()
            finally:
                self._ending.append(threading.current_thread())
                self._hand_over(self._next())

        threading.Thread(target=live, daemon=True, name=name).start()
        self.wake(thread)

    def wake(self, thread: Thread) -> None:
        self._ready.append(thread)

    def wait(self, thread: Thread) -> None:
        """For the thread that has the turn. It returns after something has woken it."""
        if (successor := self._next()) is not thread:
            thread.save()
            self._hand_over(successor)
            thread.turn.acquire()

    def give_way(self, thread: Thread) -> None:
        """For one that may never wait. If a pause is due, `main` gets the turn, and then it does again."""
        if time.monotonic() >= self._pause_at:
            self._ready.appendleft(thread)
            self.wait(thread)

    def run(self, seconds: float = math.inf) -> bool:
        """Let the threads run until `pause`, or for so many real seconds. Returns whether any could."""
        self._pause_at = time.monotonic() + seconds
        if runs := not self.is_stuck and (first := self._next()) is not self.main:
            self.main.save()
            try:
                self._hand_over(first)
                self.main.turn.acquire()
            except KeyboardInterrupt:
                self.pause()
                self.is_stuck = not self.main.turn.acquire(timeout=_TO_YIELD)
                self.main.restore()
                raise
        while self._ending:  # one that still frees tensors when Python exits would abort the process
            self._ending.pop().join(_TO_YIELD)
        return runs

    def pause(self) -> None:
        self._pause_at = -math.inf

    def _next(self) -> Thread:
        while time.monotonic() < self._pause_at:
            if self._ready:
                return self._ready.popleft()
            if not self._events:
                break
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        return self.main

    def _hand_over(self, thread: Thread) -> None:
        if not self.is_stuck:
            thread.restore()
            thread.turn.release()
