"""Imports MuJoCo for rendering without a screen, and says what is missing if that fails."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium

if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")
os.environ.setdefault("LP_NUM_THREADS", "0")  # on small images, Mesa's threads cost more than they give


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:  # each missing library fails in a way of its own
        raise gymnasium.error.DependencyNotInstalled(
            f"cannot render without a screen, with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} ({error!s:.100}); "
            "install EGL (on Debian: apt install libegl1 libgl1-mesa-dri), or libosmesa6 with MUJOCO_GL=osmesa"
        ) from None


with _explained():
    import mujoco


@functools.cache
def context(size: int) -> Any:
    """An OpenGL context that all of a process's cameras share."""
    with _explained():
        made = mujoco.GLContext(size, size)
        made.make_current()
    return made
