"""What is sent to a TorchRL logger, and how. `mlflow.py` has the adapter for MLflow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torchrl.record.loggers import Logger

Parameters = dict[str, int | float | str]  # A config, with dots in its names in place of nesting.
Summary = Mapping[str, Any]


class MetricsRow(NamedTuple):
    """Numbers to log at one frame count."""

    frames: int
    metrics: dict[str, float]


class LoggerAdapter:
    """Uses only what all of TorchRL's loggers have. Subclasses do better for particular ones."""

    max_rows_per_call = 1

    def __init__(self, logger: Logger) -> None:
        self.logger = logger

    def is_outage(self, error: Exception) -> bool:
        """Whether the call that raised this is worth trying again later."""
        return isinstance(error, OSError)

    def log_parameters(self, parameters: Parameters) -> None:
        self.logger.log_hparams(dict(parameters))

    def log_rows(self, rows: Sequence[MetricsRow]) -> None:
        for row in rows:
            self.logger.log_metrics(dict(row.metrics), step=row.frames)

    def log_file(self, frames: int, path: Path) -> None:
        """TorchRL's loggers take no files but videos."""
        if path.suffix == ".gif":
            self._log_video(path, frames)

    def _log_video(self, path: Path, frames: int) -> None:
        channels_first = torch.from_numpy(_read_gif(path)).permute(0, 3, 1, 2)
        self.logger.log_video("replay", channels_first.unsqueeze(0), step=frames)

    def close(self, summary: Summary | None) -> None:
        """With no summary, the run was stopped before its end."""
        self.logger.close()


class TensorBoardAdapter(LoggerAdapter):
    """For `TensorboardLogger`."""

    def __init__(self, logger: Logger) -> None:
        super().__init__(logger)
        self._parameters: Parameters = {}

    def log_parameters(self, parameters: Parameters) -> None:
        """They are kept until `close`, since the HParams table takes them only once, together with the results."""
        self._parameters = parameters

    def _log_video(self, path: Path, frames: int) -> None:
        """The GIF is passed on as it is, since TensorBoard's own way of making one needs an old moviepy."""
        from tensorboard.compat.proto.summary_pb2 import Summary as Event

        _, height, width, _ = _read_gif(path).shape
        image = Event.Image(height=height, width=width, encoded_image_string=path.read_bytes())
        event = Event(value=[Event.Value(tag="replay", image=image)])
        self.logger.experiment.file_writer.add_summary(event, frames)

    def close(self, summary: Summary | None) -> None:
        writer = self.logger.experiment
        if summary is not None:
            numbers = {name: value for name, value in summary.items() if not isinstance(value, str)}
            writer.add_hparams(self._parameters, numbers, run_name="summary")
        writer.flush()
        super().close(summary)


def _read_gif(path: Path) -> NDArray[np.uint8]:
    """As `[time, height, width, channels]`."""
    import imageio.v3

    return imageio.v3.imread(path, index=None, mode="RGB")
