"""Sending a run's config, metrics and files to all of its TorchRL loggers. `RunLog` calls this."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from torchrl.record.loggers import Logger, MLFlowLogger, TensorboardLogger

from ...common.secrets import mask
from ...common.serializable import jsonable
from .logger_adapters import LoggerAdapter, MetricsRow, Parameters, Summary, TensorBoardAdapter
from .logger_thread import FileMessage, LoggerThread, Message, ParametersMessage, warn_of_failure
from .mlflow import MLflowAdapter, build_mlflow_logger, is_mlflow_factory

LoggerOrFactory: TypeAlias = Logger | Callable[[], Logger]


class MissingPackageError(ImportError):
    """Unlike a logger's other failures this ends the run, which has not begun yet and is better mended now."""


class Loggers:
    """Each logger is written to from a thread of its own. A failure is a warning, and training goes on."""

    def __init__(self, given: Sequence[LoggerOrFactory]) -> None:
        self._given = given
        self._threads: list[LoggerThread] = []
        self._mlflow_run_id: str | None = None

    def open(self, earlier_state: Mapping[str, Any]) -> None:
        """Build the loggers. `earlier_state` is from `state_dict` in the run's previous process, or is empty."""
        self._mlflow_run_id = earlier_state.get("mlflow_run")
        for logger_or_factory in self._given:
            try:
                adapter = self._adapt(self._build(logger_or_factory))
            except MissingPackageError:
                raise
            except Exception as error:
                warn_of_failure(logger_or_factory, error)
                continue
            if isinstance(adapter, MLflowAdapter):
                self._mlflow_run_id = adapter.run_id
            self._threads.append(LoggerThread(adapter))

    def _build(self, logger_or_factory: LoggerOrFactory) -> Logger:
        if not callable(logger_or_factory):
            return logger_or_factory
        try:
            if is_mlflow_factory(logger_or_factory):
                return build_mlflow_logger(logger_or_factory, self._mlflow_run_id)
            return logger_or_factory()
        except ImportError as error:
            raise MissingPackageError(
                f'a logger needs a package: {error}. For ours, run: pip install "rollspec[tensorboard]" '
                'or "rollspec[mlflow]"'
            ) from None

    def _adapt(self, logger: Logger) -> LoggerAdapter:
        if isinstance(logger, MLFlowLogger):
            return MLflowAdapter(logger, self._mlflow_run_id)
        if isinstance(logger, TensorboardLogger):
            return TensorBoardAdapter(logger)
        return LoggerAdapter(logger)

    def log_config(self, config: Mapping[str, Any]) -> None:
        if self._threads:
            self._send(ParametersMessage(_to_parameters(mask(jsonable(config)))))

    def log_metrics(self, frames: int, metrics: Mapping[str, Any]) -> None:
        """Only finite numbers are sent. The frame count is their step, and no metric of its own."""
        if not self._threads:
            return
        numbers = {}
        for name, value in metrics.items():
            if name != "frames" and isinstance(value, int | float) and math.isfinite(value):
                numbers[name] = value
        self._send(MetricsRow(frames, numbers))

    def log_file(self, frames: int, path: Path) -> None:
        self._send(FileMessage(frames, path.resolve()))

    def _send(self, message: Message) -> None:
        for thread in self._threads:
            thread.send(message)

    def state_dict(self) -> dict[str, Any]:
        return {"mlflow_run": self._mlflow_run_id}

    def close(self, summary: Summary | None) -> None:
        """With no summary, the run was stopped before its end."""
        for thread in self._threads:
            thread.close(summary)


def _to_parameters(config: Mapping[str, Any], prefix: str = "") -> Parameters:
    """Flatten a config."""
    parameters: Parameters = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            parameters |= _to_parameters(value, f"{name}.")
        elif isinstance(value, int | float | str):
            parameters[name] = value
        else:
            parameters[name] = str(value)
    return parameters
