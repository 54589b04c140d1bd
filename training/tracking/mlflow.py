"""Logging to MLflow, in one MLflow run however often the training is resumed.

MLflow is an optional package, so each function imports it only once an MLflow logger is in use.
"""

from __future__ import annotations

import os
import re
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrl.record.loggers import MLFlowLogger

from ...common.temporary import temporary_environ
from .logger_adapters import LoggerAdapter, MetricsRow, Parameters, Summary

if TYPE_CHECKING:
    from mlflow import MlflowClient

# MLflow's own limits.
_MAX_METRICS_PER_CALL = 1000
_MAX_PARAMETERS_PER_CALL = 100
_MAX_PARAMETER_LENGTH = 6000
_MAX_NAME_LENGTH = 250

_OUTAGE_CODES = ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED")


def is_mlflow_factory(factory: Callable[[], Any]) -> bool:
    return getattr(factory, "func", factory) is MLFlowLogger


def build_mlflow_logger(factory: Any, earlier_run_id: str | None) -> MLFlowLogger:
    """Call a partial of `MLFlowLogger`, so that it opens the earlier run and not a new one, if its store has that."""
    import mlflow

    tracking_uri = factory.keywords.get("tracking_uri")
    if not tracking_uri:
        _, tracking_uri, *_ = factory.args
    variables = {}
    if earlier_run_id and _has_run(mlflow.MlflowClient(tracking_uri), earlier_run_id):
        variables["MLFLOW_RUN_ID"] = earlier_run_id
    # This also undoes what the logger writes into the environment, which is its tracking URI.
    with temporary_environ(variables):
        return factory()


class MLflowAdapter(LoggerAdapter):
    """TorchRL's logger opens the run. Batches of steps, artifacts and resuming need MLflow's own client.

    Attributes:
        run_id: Of the MLflow run that it writes to.
    """

    max_rows_per_call = 25

    def __init__(self, logger: MLFlowLogger, earlier_run_id: str | None) -> None:
        import mlflow

        super().__init__(logger)
        self.run_id = str(logger.experiment.info.run_id)
        self._client = mlflow.MlflowClient(logger.log_dir)
        self._last_timestamp = 0
        if earlier_run_id is not None and earlier_run_id != self.run_id:
            self._switch_to(earlier_run_id)

    def _switch_to(self, earlier_run_id: str) -> None:
        """A logger that came ready-built has opened a run of its own, which is deleted if it is still empty."""
        import mlflow

        if not _has_run(self._client, earlier_run_id):
            warnings.warn(f"this MLflow store lacks the run {earlier_run_id}, so a new one begins", stacklevel=1)
            return
        self._end_run("FINISHED")
        logged = self._client.get_run(self.run_id).data
        if not logged.metrics and not logged.params:
            self._client.delete_run(self.run_id)
        self.run_id = mlflow.start_run(earlier_run_id, experiment_id=self.logger.id).info.run_id

    def is_outage(self, error: Exception) -> bool:
        return super().is_outage(error) or getattr(error, "error_code", None) in _OUTAGE_CODES

    def log_parameters(self, parameters: Parameters) -> None:
        """Only those that the run does not have yet, since MLflow does not let a parameter change."""
        from mlflow.entities import Param

        logged = self._client.get_run(self.run_id).data.params
        texts = {_valid_name(name): str(value)[:_MAX_PARAMETER_LENGTH] for name, value in parameters.items()}
        new = [Param(name, text) for name, text in texts.items() if name not in logged]
        for start in range(0, len(new), _MAX_PARAMETERS_PER_CALL):
            self._client.log_batch(self.run_id, params=new[start : start + _MAX_PARAMETERS_PER_CALL])

    def log_rows(self, rows: Sequence[MetricsRow]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for row in rows:
            timestamp = self._next_timestamp()
            for name, value in row.metrics.items():
                metrics.append(Metric(_valid_name(name), float(value), timestamp, row.frames))
        for start in range(0, len(metrics), _MAX_METRICS_PER_CALL):
            self._client.log_batch(self.run_id, metrics[start : start + _MAX_METRICS_PER_CALL])

    def _next_timestamp(self) -> int:
        """In milliseconds. Each row needs its own, or MLflow would take two episodes with equal values for one."""
        self._last_timestamp = max(self._last_timestamp + 1, int(time.time() * 1000))
        return self._last_timestamp

    def log_file(self, frames: int, path: Path) -> None:
        self._client.log_artifact(self.run_id, os.fspath(path), path.parent.name)

    def close(self, summary: Summary | None) -> None:
        self._end_run("KILLED" if summary is None else "FINISHED")

    def _end_run(self, status: str) -> None:
        import mlflow

        active_run = mlflow.active_run()
        if active_run is not None and active_run.info.run_id == self.run_id:
            mlflow.end_run(status)  # The next job of a sweep shares this process, and must find no run active.
        else:
            self._client.set_terminated(self.run_id, status)


def _has_run(client: MlflowClient, run_id: str) -> bool:
    import mlflow

    try:
        run = client.get_run(run_id)
    except mlflow.exceptions.MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return False
        raise
    return bool(run.info.lifecycle_stage == "active")


def _valid_name(name: str) -> str:
    """MLflow refuses a whole batch for one name that has other characters, or that would be an odd path."""
    allowed = re.sub(r"[^\w\-. /]", "_", str(name))
    shortened = allowed[: _MAX_NAME_LENGTH - 10]  # This leaves room for the underscores that follow.
    parts = []
    for part in shortened.split("/"):
        is_odd = not part.strip(".") or part.startswith("..")
        parts.append(f"_{part}" if is_odd else part)
    return "/".join(parts)[:_MAX_NAME_LENGTH]
