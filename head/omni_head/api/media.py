"""Reads a Python caller's images, audio and video: arrays, PIL images, bytes or paths. These calls block."""

import io
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import PIL.Image

from omni_head.requests import voices
from omni_head.requests.attachments import Attachments, is_inline, read_video
from omni_pipeline import Audio, Image, InvalidRequest, Video, VoiceSample
from omni_pipeline.media import images
from omni_pipeline.media.spool import SpoolFile

MAX_FILE_BYTES = 1 << 30
MAX_VIDEO_BYTES = 256 << 20


def read_images(given: Any, folder: Path) -> tuple[Image, ...]:
    param, read = "multi_modal_data.image", []
    for each in given if isinstance(given, list | tuple) else [given]:
        if isinstance(each, np.ndarray) and each.dtype == np.uint8 and each.shape[2:] in ((), (3,), (4,)):
            each = PIL.Image.fromarray(each)
        if isinstance(each, PIL.Image.Image):
            read.append(Image.from_pil(each))
        else:
            data = each.data if isinstance(each, Image) else _file(each, folder, param, "a PIL image")
            read.append(images.read(data, param=param))
    return tuple(read)


def read_videos(given: Any, folder: Path) -> tuple[Video, ...]:
    param, listed = "multi_modal_data.video", given if isinstance(given, list | tuple) else [given]
    files = [
        each.data if isinstance(each, Video) else _file(each, folder, param, "a Video") for each in listed
    ]
    if sum(map(len, files)) > MAX_VIDEO_BYTES:
        raise InvalidRequest(f"{param}: the files come to over {MAX_VIDEO_BYTES >> 20} MiB", param=param)
    return tuple(read_video(file, param) for file in files)


def read_voice(given: Any, text: str | None, sample_rate: int, folder: Path) -> VoiceSample:
    param = "ref_audio"
    if isinstance(given, str) and is_inline(given):
        given = Attachments(lambda: sample_rate).file_at(given, param)
    return voices.sample_of(read_audio(given, sample_rate, folder, param), text, param)


def read_audio(given: Any, sample_rate: int, folder: Path, param: str = "multi_modal_data.audio") -> Audio:
    from omni_pipeline.media import audio

    match given:
        case [only]:
            return read_audio(only, sample_rate, folder, param)
        case [samples, int() | float() | np.integer() as rate] if 1000 <= rate <= 384_000:
            given = Audio.from_samples(_mono(samples, param), int(rate))
    if isinstance(given, Audio):
        return audio.resample(given, sample_rate)
    return audio.decode(_file(given, folder, param, "one (samples, rate)"), sample_rate, param=param)


def read_recording(
    given: Any,
    sample_rate: int,
    folder: Path,
    overflow: SpoolFile,
    max_s: float,
    on_progress: Callable[[int], None],
) -> Audio:
    """Like `read_audio`, but a long file goes to `overflow`, and is never whole in memory."""
    from omni_pipeline.media import audio

    param = "multi_modal_data.audio"
    if isinstance(given, list | tuple) and len(given) == 1:
        given = given[0]
    if not isinstance(given, bytes | bytearray | str | os.PathLike):
        return read_audio(given, sample_rate, folder)
    try:
        with _open(given, folder, param) as file:
            return audio.decode_recording(
                file, sample_rate, overflow, max_s=max_s, param=param, on_progress=on_progress
            )
    except Exception:
        overflow.close()
        raise


def _open(given: bytes | bytearray | str | os.PathLike[str], folder: Path, param: str) -> BinaryIO:
    if isinstance(given, bytes | bytearray):
        return io.BytesIO(given)
    try:
        if not stat.S_ISREG((folder / given).stat().st_mode):
            raise ValueError("not a regular file")
        return (folder / given).open("rb")
    except (OSError, ValueError) as error:
        raise _unreadable(given, error, param) from None


def _mono(samples: Any, param: str) -> np.ndarray:
    array = np.asarray(samples)
    if array.dtype in (np.int16, np.int32):
        array = array / -float(np.iinfo(array.dtype).min)
    if array.dtype.kind != "f" or array.ndim not in (1, 2) or not array.size or not np.isfinite(array).all():
        problem = f"expected finite floats in one or two dimensions, got {array.dtype} of shape {array.shape}"
        raise InvalidRequest(f"{param}: {problem}", param=param)
    return array if array.ndim == 1 else np.asarray(array.mean(axis=int(np.argmin(array.shape))))


def _file(given: Any, folder: Path, param: str, other_form: str) -> bytes:
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if not isinstance(given, str | os.PathLike):
        problem = f"expected {other_form}, a file's bytes or a path, got {type(given).__name__}"
        raise InvalidRequest(f"{param}: {problem}", param=param)
    try:
        path = folder / given
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise ValueError("not a file of at most 1 GiB")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise _unreadable(given, error, param) from None


def _unreadable(path: object, error: OSError | ValueError, param: str) -> InvalidRequest:
    reason = error.strerror if isinstance(error, OSError) else error
    return InvalidRequest(f"{param}: {str(path)[:200]}: {reason}", param=param)
