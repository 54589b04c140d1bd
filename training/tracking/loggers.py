"""Sending a run's metrics and files to TorchRL's loggers, none of which may end the run or hold it up."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torchrl.record.loggers import MLFlowLogger

from ...common.secrets import TEMPLATE, conceal, mask_uri_passwords
from .logger_adapters import MLflowSink, Row, Sink, going_on_in

_PAUSE = 2.0  # seconds that rows gather, since one write to a database costs about as much as fifty


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and TEMPLATE not in value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            value = value[TEMPLATE] if isinstance(value, Mapping) else value
            flat[f"{prefix}{key}"] = value if isinstance(value, int | float | str) else str(value)
    return flat


class Loggers:
    """`state` is that of the run's earlier process, if any."""

    def __init__(self, loggers: Sequence[Any], state: Mapping[str, Any]) -> None:
        self._senders: list[_Sender] = []
        self._mlflow_run = state.get("mlflow_run")
        for logger in loggers:
            with _warning_of(logger, set()):
                sink = self._open(logger)
                self._mlflow_run = sink.run if isinstance(sink, MLflowSink) else self._mlflow_run
                self._senders.append(_Sender(sink))

    def _open(self, logger: Any) -> Sink:
        try:
            if callable(logger):
                with going_on_in(self._mlflow_run, logger):
                    logger = logger()
        except ImportError as error:
            raise MissingPackageError(
                f'a logger needs a package: {error}. For ours, run: pip install "rollspec[tensorboard]" '
                'or "rollspec[mlflow]"'
            ) from None
        return MLflowSink(logger, self._mlflow_run) if isinstance(logger, MLFlowLogger) else Sink(logger)

    def parameters(self, config: Mapping[str, Any]) -> None:
        for sender in self._senders:
            sender.send(partial(sender.sink.parameters, flattened(conceal(config))))

    def row(self, metrics: Mapping[str, Any]) -> None:
        for sender in self._senders:
            sender.queue.append({k: v for k, v in metrics.items() if isinstance(v, int | float) and math.isfinite(v)})

    def file(self, path: Path) -> None:
        for sender in self._senders:
            sender.send(partial(_if_still_there, sender.sink.file, path.resolve()))

    def state_dict(self) -> dict[str, Any]:
        return {"mlflow_run": self._mlflow_run}

    def close(self, summary: Mapping[str, Any] | None) -> None:
        """With no summary, the run was stopped."""
        for sender in self._senders:
            sender.close(summary)


class MissingPackageError(ImportError):
    """Known before the run has begun, so better mended than warned of."""


def _if_still_there(send: Callable[[Path], None], path: Path) -> None:
    if os.path.exists(path):  # a checkpoint may have been pruned during an outage
        send(path)


@contextlib.contextmanager
def _warning_of(logger: Any, warned: set[type]) -> Iterator[None]:
    try:
        yield
    except MissingPackageError:
        raise
    except Exception as error:
        if type(error) not in warned:
            warned.add(type(error))
            name = getattr(getattr(logger, "func", logger), "__name__", type(logger).__name__)
            warnings.warn(f"{name} failed, and training goes on: {mask_uri_passwords(repr(error))}", stacklevel=1)


class _Sender:
    """A thread for one logger. What an outage holds up is sent after it, in order."""

    def __init__(self, sink: Sink) -> None:
        self.sink, self.queue = sink, deque[Row | Callable[[], None]]()
        self._warned: set[type] = set()
        self._wake, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="rollspec logger", daemon=True)
        self._thread.start()

    def send(self, action: Callable[[], None]) -> None:
        self.queue.append(action)
        self._wake.set()

    def _work(self) -> None:
        last = False
        while not last:
            self._wake.wait(_PAUSE)
            self._wake.clear()
            last = self._closing
            while self.queue and self._send_next():
                pass

    def _send_next(self) -> bool:
        """Return whether the logger could be reached."""
        items = [self.queue.popleft()]
        while len(items) < self.sink.rows_at_once and self.queue and not any(map(callable, (items[0], self.queue[0]))):
            items.append(self.queue.popleft())
        reached = True
        with _warning_of(self.sink.logger, self._warned):
            try:
                items[0]() if callable(items[0]) else self.sink.rows(items)  # type: ignore[arg-type]
            except Exception as error:
                if not (reached := not self.sink.is_outage(error)):
                    self.queue.extendleft(reversed(items))
                raise
        return reached

    def close(self, summary: Mapping[str, Any] | None) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()
        if unsent := sum(not callable(item) for item in self.queue):
            name = type(self.sink.logger).__name__
            warnings.warn(
                f"{name} is still out of reach, so it lacks {unsent} rows. The CSV files have them.", stacklevel=1
            )
        with _warning_of(self.sink.logger, self._warned):
            self.sink.close(summary)
