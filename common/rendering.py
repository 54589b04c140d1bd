"""Turning what an env's `render()` returns into a frame of video, for episode replays and `rollspec watch`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_frame(rendered: Any) -> NDArray[np.uint8]:
    """Return a copy of the rendered image, of shape (height, width, channels).

    Raises:
        ValueError: The env rendered no image.
    """
    if np.ndim(rendered) == 4:  # A vector env of one env returns a list of one image.
        rendered = rendered[0]
    if np.ndim(rendered) != 3:
        raise ValueError('this env gives no frame from render() under render_mode="rgb_array"')
    return np.array(rendered, np.uint8)
