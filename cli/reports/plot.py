"""The picture of `rollspec report`: a panel for each env and metric, with a line for each experiment."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from .curves import read_curve
from .experiments import Experiment
from .statistics import interval_band

Band = Literal["range", "interval"]

_CAPTIONS = {
    "range": "Line: mean over seeds. Band: lowest to highest seed.",
    "interval": "Line: mean over seeds. Band: its 95% t interval at each point.",
}
_DOTTED_CAPTION = "Dotted: mean of the seeds that have a value there."
_MAX_COLUMNS = 3
_PANEL_WIDTH = 5.5  # In inches.
_PANEL_HEIGHT = 3.6
_TITLE_LINE_LENGTH = 50
_LEGEND_LINE_LENGTH = 60


def draw_learning_curves(experiments: Sequence[Experiment], metrics: Sequence[str], band: Band, output: Path) -> None:
    """Write the picture, in the format that the suffix of `output` names."""
    envs = dict.fromkeys(experiment.env for experiment in experiments)
    panels = list(itertools.product(envs, metrics))
    num_columns = min(len(panels), _MAX_COLUMNS)
    num_rows = math.ceil(len(panels) / num_columns)
    with matplotlib.rc_context({"text.parse_math": False}):  # A name with dollar signs is not a formula.
        figure = Figure(figsize=(_PANEL_WIDTH * num_columns, _PANEL_HEIGHT * num_rows), layout="constrained")
        file_type = output.suffix.removeprefix(".").lower()
        if file_type not in figure.canvas.get_supported_filetypes():
            raise ValueError(f"{output} does not end as a picture's name does. Use .png, .svg or .pdf.")

        for position, (env, metric) in enumerate(panels, start=1):
            title = textwrap.fill(env, _TITLE_LINE_LENGTH)
            axes = figure.add_subplot(num_rows, num_columns, position, title=title, xlabel="frames", ylabel=metric)
            for experiment in experiments:
                if experiment.env == env:
                    _draw_experiment(axes, experiment, metric, band)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
            axes.legend(fontsize="small")
        has_dotted = any(line.get_linestyle() == ":" for axes in figure.axes for line in axes.lines)
        caption = f"{_CAPTIONS[band]}\n{_DOTTED_CAPTION}" if has_dotted else _CAPTIONS[band]
        figure.supxlabel(caption, fontsize="small")
        figure.savefig(output, dpi=100)


def _draw_experiment(axes: Axes, experiment: Experiment, metric: str, band: Band) -> None:
    """Draw the mean over the seeds inside its band, and a dotted line where some seeds have no value."""
    all_curves = [read_curve(run.path, metric, required=True) for run in experiment.runs]
    curves = [curve for curve in all_curves if not curve.is_empty]
    if not curves:
        return

    # Every curve is put on one grid of frames, with NaN where it has not begun or has ended.
    frames = np.unique(np.concatenate([curve.frames for curve in curves]))
    values = np.array([np.interp(frames, curve.frames, curve.values, left=np.nan, right=np.nan) for curve in curves])

    seeds = "1 seed" if len(curves) == 1 else f"{len(curves)} seeds"
    label = textwrap.fill(f"{experiment.label} ({seeds})", _LEGEND_LINE_LENGTH)
    mean = values.mean(axis=0)
    has_all_seeds = ~np.isnan(mean)
    (line,) = axes.plot(frames, mean, label=label)
    if has_all_seeds.sum() == 1:
        line.set_marker("o")  # A line of one point would not show.
    if len(curves) == 1:
        return

    lower, upper = interval_band(values) if band == "interval" else (values.min(axis=0), values.max(axis=0))
    axes.fill_between(frames, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    if not has_all_seeds.all():
        axes.plot(frames, np.ma.masked_invalid(values).mean(axis=0), color=line.get_color(), linestyle=":")
