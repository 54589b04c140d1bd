"""What each kind of TorchRL logger needs, beyond its common interface."""

from __future__ import annotations

import contextlib
import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from torchrl.record.loggers import MLFlowLogger, TensorboardLogger

Row = Mapping[str, Any]
_MLFLOW_METRICS, _MLFLOW_PARAMETERS = 1000, 100  # the most that it takes in one call


class Sink:
    rows_at_once = 1

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self._parameters: dict[str, Any] = {}

    def is_outage(self, error: Exception) -> bool:
        return isinstance(error, OSError)

    def parameters(self, parameters: dict[str, Any]) -> None:
        self._parameters = parameters
        if not isinstance(self.logger, TensorboardLogger):  # whose table takes them once, with the results
            self.logger.log_hparams(parameters)

    def rows(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self.logger.log_metrics({k: v for k, v in row.items() if k != "frames"}, step=row["frames"])

    def file(self, path: Path) -> None:
        """Only videos: TorchRL's interface has no other files."""
        if path.suffix != ".gif":
            return
        import imageio.v3 as imageio
        import torch

        step = int(path.name.split("-")[0])
        frames = imageio.imread(path, index=None, mode="RGB")
        if isinstance(self.logger, TensorboardLogger):
            # A GIF is what TensorBoard shows; its own way of making one needs an old moviepy.
            from tensorboard.compat.proto.summary_pb2 import Summary

            image = Summary.Image(height=frames.shape[1], width=frames.shape[2], encoded_image_string=path.read_bytes())
            self.logger.experiment.file_writer.add_summary(
                Summary(value=[Summary.Value(tag="replay", image=image)]), step
            )
        else:
            self.logger.log_video("replay", torch.from_numpy(frames).permute(0, 3, 1, 2)[None], step=step)

    def close(self, summary: Row | None) -> None:
        if isinstance(self.logger, TensorboardLogger):
            if summary is not None:
                self.logger.experiment.add_hparams(self._parameters, dict(summary), run_name="summary")
            self.logger.experiment.flush()
        self.logger.close()


@contextlib.contextmanager
def going_on_in(run: str | None, factory: Any) -> Iterator[None]:
    """Have an MLflow logger open this run and not a new one, and leave the process's tracking URI as it is."""
    if getattr(factory, "func", factory) is not MLFlowLogger:
        yield
        return
    import mlflow

    uri = factory.keywords.get("tracking_uri") or factory.args[1]
    with mock.patch.dict(os.environ, {"MLFLOW_RUN_ID": run} if run and _has_run(mlflow.MlflowClient(uri), run) else {}):
        yield


def _has_run(client: Any, run: str) -> bool:
    import mlflow

    try:
        return bool(client.get_run(run).info.lifecycle_stage == "active")
    except mlflow.exceptions.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False


class MLflowSink(Sink):
    """TorchRL's logger opens the run. Batches of steps, artifacts and resuming need MLflow's own client."""

    rows_at_once = 25

    def __init__(self, logger: Any, earlier_run: str | None) -> None:
        import mlflow

        super().__init__(logger)
        self._time = 0
        self._client, self.run = mlflow.MlflowClient(logger.log_dir), str(logger.experiment.info.run_id)
        if earlier_run not in (None, self.run):  # the logger came ready-built
            if _has_run(self._client, str(earlier_run)):
                self._end("FINISHED")
                if not (data := self._client.get_run(self.run).data).metrics and not data.params:
                    self._client.delete_run(self.run)
                self.run = mlflow.start_run(earlier_run, experiment_id=logger.id).info.run_id
            else:
                warnings.warn(f"this MLflow store lacks the run {earlier_run}, so a new one begins", stacklevel=1)

    def is_outage(self, error: Exception) -> bool:
        codes = ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED")
        return super().is_outage(error) or getattr(error, "error_code", None) in codes

    def parameters(self, parameters: dict[str, Any]) -> None:
        from mlflow.entities import Param

        known = self._client.get_run(self.run).data.params  # MLflow does not let a parameter change
        named = {_accepted(key): str(value)[:6000] for key, value in parameters.items()}
        new = [Param(key, value) for key, value in named.items() if key not in known]
        for start in range(0, len(new), _MLFLOW_PARAMETERS):
            self._client.log_batch(self.run, params=new[start : start + _MLFLOW_PARAMETERS])

    def rows(self, rows: Sequence[Row]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for row in rows:
            # A time of its own, or MLflow would take two episodes with equal values for one.
            self._time, step = max(self._time + 1, int(time.time() * 1000)), row["frames"]
            metrics += [Metric(_accepted(k), float(v), self._time, step) for k, v in row.items() if k != "frames"]
        for start in range(0, len(metrics), _MLFLOW_METRICS):
            self._client.log_batch(self.run, metrics[start : start + _MLFLOW_METRICS])

    def file(self, path: Path) -> None:
        self._client.log_artifact(self.run, os.fspath(path), path.parent.name)

    def close(self, summary: Row | None) -> None:
        self._end("KILLED" if summary is None else "FINISHED")

    def _end(self, status: str) -> None:
        import mlflow

        if (active := mlflow.active_run()) is not None and active.info.run_id == self.run:
            mlflow.end_run(status)  # the jobs of a sweep share a process
        else:
            self._client.set_terminated(self.run, status)


def _accepted(name: str) -> str:
    """MLflow refuses a whole batch for one name with other characters, or one that is an odd path."""
    parts = re.sub(r"[^\w\-. /]", "_", str(name))[:240].split("/")
    return "/".join(part if part.strip(".") and not part.startswith("..") else f"_{part}" for part in parts)[:250]
