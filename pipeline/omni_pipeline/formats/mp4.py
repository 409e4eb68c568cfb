"""Writes MP4 video files, through PyAV."""

import io
from collections.abc import Sequence
from fractions import Fraction

import av
import PIL.Image

# Without cpu-independent, x264's AVX-512 code gives the same frames different bytes from run to run.
_OPTIONS = {"crf": "18", "x264-params": "cpu-independent=1"}


def encode(frames: Sequence[PIL.Image.Image], fps: float) -> bytes:
    """H.264 with 4:2:0 colour, which every player supports. An odd width or height is scaled to even."""
    if not frames:
        raise ValueError("a video needs at least one frame")
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", Fraction(fps).limit_denominator(1001), _OPTIONS)
        codec = stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in frames[0].size)
        codec.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame.convert("RGB"))))  # type: ignore[no-untyped-call]
        container.mux(stream.encode())
    return file.getvalue()
