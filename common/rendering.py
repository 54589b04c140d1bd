"""What an env renders."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_frame(rendered: Any) -> NDArray[np.uint8]:
    """A vector env of one gives its frame in a list."""
    if np.ndim(frame := rendered[0] if np.ndim(rendered) == 4 else rendered) != 3:
        raise ValueError('this env gives no frame from render() under render_mode="rgb_array"')
    return np.array(frame, np.uint8)
