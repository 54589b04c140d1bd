"""Writes the frames that an env renders to a GIF or an MP4 file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...common.rendering import as_frame

_DEFAULT_FPS = 30
_SHORTEST_GIF_FRAME_MILLISECONDS = 20  # Viewers slow down anything shorter.


class VideoWriter:
    """The file is opened at the first frame. With no `fps`, the env's own rate is used."""

    def __init__(self, path: Path, fps: float | None) -> None:
        if path.suffix.lower() not in (".gif", ".mp4"):
            raise ValueError(f"a video is a .gif or an .mp4 file, not {path.name}")
        try:
            import imageio.v2 as imageio
            import imageio_ffmpeg  # noqa: F401
        except ImportError as error:
            raise ImportError(f'videos need {error.name}. Run: pip install "rollspec[video]"') from None
        self._imageio = imageio
        self._path = path
        self._fps = fps
        self._writer: Any = None

    def add_frame_of(self, env: Any) -> None:
        frame = as_frame(env.render())
        if self._writer is None:
            self._writer = self._open(self._frame_rate(env))
        self._writer.append_data(frame)

    def _frame_rate(self, env: Any) -> float:
        if self._fps:
            return self._fps
        own_rate = getattr(env, "metadata", {}).get("render_fps")
        return float(own_rate) if own_rate else _DEFAULT_FPS

    def _open(self, fps: float) -> Any:
        options: dict[str, Any] = {"fps": fps, "macro_block_size": 2}
        if self._path.suffix.lower() == ".gif":
            options = {"duration": max(_SHORTEST_GIF_FRAME_MILLISECONDS, 1000 / fps), "loop": 0}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return self._imageio.get_writer(self._path.resolve(), mode="I", **options)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
