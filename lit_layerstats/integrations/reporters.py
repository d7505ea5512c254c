"""Logs through the callbacks that transformers' Trainer makes for `report_to`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Reporter:
    """A logger that hands values to one such callback.

    Some of them count each call of `on_log` as a step. So where the Trainer is about to log, our values join its own.
    """

    def __init__(self, callback: Any, args: Any, state: Any, given: dict[str, Any]) -> None:
        self.__qualname__ = type(callback).__name__
        self.control: Any = None
        """The Trainer's, as of the present step."""
        self._callback = callback
        self._args = args
        self._state = state
        self._given = given
        self._waiting: dict[str, float] = {}
        self._inner: Any = None
        self._replaced: Any = None

    def __call__(self, values: dict[str, float], step: int) -> None:
        if not self._waiting and values:
            self._replaced = vars(self._callback).get("on_log")
            self._inner = self._callback.on_log
            self._callback.on_log = self._on_trainers_log
        self._waiting |= values
        if not getattr(self.control, "should_log", False):
            self.send_waiting()

    def _take_waiting(self) -> dict[str, float]:
        values = self._waiting
        self._waiting = {}
        if values and vars(self._callback).get("on_log") == self._on_trainers_log:
            del self._callback.on_log
            if self._replaced is not None:
                self._callback.on_log = self._replaced
        return values

    def _on_trainers_log(self, args: Any, state: Any, control: Any, logs: Any = None, **given: Any) -> Any:
        return self._inner(args, state, control, logs={**self._take_waiting(), **(logs or {})}, **given)

    def send_waiting(self) -> None:
        """For values that no log of the Trainer's has come for."""
        if values := self._take_waiting():
            with _without_next_step(getattr(self._callback, "live", None)):
                self._inner(self._args, self._state, self.control, logs=values, **self._given)

    def add_text(self, key: str, text: str, step: int) -> None:
        callback = self._callback
        if (writer := getattr(callback, "tb_writer", None)) is not None:
            writer.add_text(key, text, step)
        elif (run := getattr(getattr(callback, "_wandb", None), "run", None)) is not None:
            run.summary[key] = text.strip()
        elif (mlflow := getattr(callback, "_ml_flow", None)) is not None and mlflow.active_run():
            mlflow.log_text(text.strip(), f"{key}-{step}.txt")


@contextmanager
def _without_next_step(live: Any) -> Iterator[None]:
    """DVCLive's only step axis is its count of logs, so ours go to the step of the Trainer's next one."""
    if live is None:
        yield
        return
    live.next_step = lambda: None
    try:
        yield
    finally:
        del live.next_step
