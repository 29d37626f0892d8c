"""An episode's frames as a GIF or a video."""

import importlib
from pathlib import Path

import numpy as np
from PIL import Image

from reinforge.config.settings import PartSpec
from reinforge.control.envs.factory import make_env
from reinforge.core.errors import UserError
from reinforge.core.extras import require_extra

_KINDS = (".gif", ".mp4")
_MOST_FRAMES = 1000  # beyond which every other one is dropped, as they are held in memory


class VideoWriter:
    def __init__(self, spec: PartSpec, path: Path) -> None:
        if path.suffix.lower() not in _KINDS:
            raise UserError(f"{path}: a video's name ends in {' or '.join(_KINDS)}. Rename it.")
        self._is_gif = path.suffix.lower() == ".gif"
        if not self._is_gif:
            require_extra("MP4, unlike GIF,", "video", "imageio", "imageio_ffmpeg")
        try:
            self.env = make_env(spec, render_mode="rgb_array")
        except UserError as error:
            raise UserError(f'{error} A video needs it to take render_mode="rgb_array".') from error
        self._path, self._steps, self._stride = path, 0, 1
        self._frames: list[np.ndarray] = []

    def add_frame(self) -> None:
        if self._steps % self._stride == 0:
            self._frames.append(self._rendered())
        self._steps += 1
        if len(self._frames) > _MOST_FRAMES:
            self._frames, self._stride = self._frames[::2], 2 * self._stride

    def save(self) -> None:
        """With the episode's last state, and at its own speed."""
        frames = [*self._frames, self._rendered()]
        rate = (self.env.metadata.get("render_fps") or 30) / self._stride
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if self._is_gif:
                _write_gif(self._path, frames, rate)
            else:
                importlib.import_module("imageio.v2").mimwrite(self._path, frames, fps=rate)
        except OSError as error:
            raise UserError(f"Cannot write {self._path}: {error}. Choose another file.") from error

    def close(self) -> None:
        self.env.close()

    def _rendered(self) -> np.ndarray:
        try:
            frame = np.array(self.env.render())
        except Exception as error:
            raise UserError(
                f"The environment could not render: {type(error).__name__}: {error}. Without "
                "a screen, MuJoCo needs MUJOCO_GL=egl or osmesa."
            ) from error
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] not in (3, 4):
            raise UserError(
                f"The environment's render gave {frame.dtype} of shape {frame.shape}. A video "
                "needs bytes of shape (height, width, 3)."
            )
        return frame[..., :3]


def _write_gif(path: Path, frames: list[np.ndarray], rate: float) -> None:
    stride = int(np.ceil(rate / 50))  # browsers slow down a GIF that is any faster
    first, *rest = (
        Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE)
        for frame in frames[::stride]
    )
    first.save(path, save_all=True, append_images=rest, duration=1000 * stride / rate, loop=0)
