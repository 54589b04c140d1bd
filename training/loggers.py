"""Sending a run's metrics and files to TorchRL's loggers, none of which may end the run."""

from __future__ import annotations

import contextlib
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchrl.record.loggers import MLFlowLogger, TensorboardLogger

_FLUSH_SECONDS = 5.0
_MLFLOW_BATCH = 1000  # the most metrics that it takes in one call


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value if isinstance(value, int | float | str) else str(value)
    return flat


class Loggers:
    """Rows are held for a few seconds, since one write to a database costs about as much as fifty."""

    def __init__(self, loggers: Sequence[Any], state: Mapping[str, Any]) -> None:
        self._rows: list[Mapping[str, Any]] = []
        self._flushed = time.monotonic()
        self._warned: set[str] = set()
        self._sinks: list[_Sink] = []
        for logger in loggers:
            with self._guard(logger):
                try:
                    logger = logger() if callable(logger) else logger
                except ImportError as error:
                    raise MissingPackageError(
                        f'a logger needs a package: {error}. For ours, run: pip install "rollspec[tensorboard]" '
                        'or "rollspec[mlflow]"'
                    ) from None
                is_mlflow = isinstance(logger, MLFlowLogger)
                self._sinks.append(_MLflowSink(logger, state.get("mlflow_run")) if is_mlflow else _Sink(logger))

    @contextlib.contextmanager
    def _guard(self, logger: Any) -> Iterator[None]:
        try:
            yield
        except MissingPackageError:
            raise
        except Exception as error:
            name = getattr(getattr(logger, "func", logger), "__name__", type(logger).__name__)
            if (kind := f"{name} {type(error)}") not in self._warned:
                self._warned.add(kind)
                warnings.warn(f"{name} failed, and training goes on: {error!r}", stacklevel=1)

    def _each(self, action: Callable[[_Sink], None]) -> None:
        for sink in self._sinks:
            with self._guard(sink.logger):
                action(sink)

    def parameters(self, config: Mapping[str, Any]) -> None:
        self._each(lambda sink: sink.parameters(flattened(config)))

    def row(self, metrics: Mapping[str, Any]) -> None:
        if self._sinks:
            self._rows.append({k: v for k, v in metrics.items() if isinstance(v, int | float) and math.isfinite(v)})
            if time.monotonic() - self._flushed > _FLUSH_SECONDS:
                self.flush()

    def flush(self) -> None:
        rows, self._rows = self._rows, []
        self._each(lambda sink: sink.rows(rows))
        self._flushed = time.monotonic()

    def file(self, path: Path) -> None:
        self.flush()
        self._each(lambda sink: sink.file(path))

    def state_dict(self) -> dict[str, Any]:
        return {"mlflow_run": next((sink.run for sink in self._sinks if isinstance(sink, _MLflowSink)), None)}

    def close(self, finished: bool) -> None:
        self.flush()
        self._each(lambda sink: sink.close(finished))


class MissingPackageError(ImportError):
    """Known before the run has begun, so better mended than warned of."""


class _Sink:
    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def parameters(self, parameters: dict[str, Any]) -> None:
        self.logger.log_hparams(parameters)

    def rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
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

    def close(self, finished: bool) -> None:
        self.logger.close()


class _MLflowSink(_Sink):
    """TorchRL's logger opens the run. Batches of steps, artifacts and resuming need MLflow's own client."""

    def __init__(self, logger: Any, earlier_run: str | None) -> None:
        import mlflow

        super().__init__(logger)
        self._time = 0
        self._client, self.run = mlflow.MlflowClient(), str(logger.experiment.info.run_id)
        if earlier_run is not None:
            try:
                self._client.get_run(earlier_run)
            except mlflow.exceptions.MlflowException:
                warnings.warn(f"this MLflow store lacks the run {earlier_run}, so a new one begins", stacklevel=1)
            else:
                mlflow.end_run()
                self._client.delete_run(self.run)
                self.run = mlflow.start_run(earlier_run, experiment_id=logger.id).info.run_id

    def parameters(self, parameters: dict[str, Any]) -> None:
        known = self._client.get_run(self.run).data.params  # MLflow does not let a parameter change
        super().parameters({key: value for key, value in parameters.items() if key not in known})

    def rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for row in rows:
            # A time of its own, or MLflow would take two episodes with equal values for one.
            self._time = max(self._time + 1, int(time.time() * 1000))
            metrics += [Metric(k, float(v), self._time, row["frames"]) for k, v in row.items() if k != "frames"]
        for start in range(0, len(metrics), _MLFLOW_BATCH):
            self._client.log_batch(self.run, metrics[start : start + _MLFLOW_BATCH])

    def file(self, path: Path) -> None:
        self._client.log_artifact(self.run, os.fspath(path), path.parent.name)

    def close(self, finished: bool) -> None:
        import mlflow

        mlflow.end_run("FINISHED" if finished else "KILLED")  # the jobs of a sweep share a process
