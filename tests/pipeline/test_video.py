"""Writing video files."""

import numpy as np
import PIL.Image

from omni_pipeline import Video


def test_the_same_frames_give_the_same_file_whatever_memory_held_before():
    """x264's defaults fail this only on a processor with AVX-512."""
    random = np.random.default_rng(0)
    picture = random.integers(0, 216, (16, 16, 3), np.uint8)
    frames = [
        PIL.Image.fromarray(picture + random.integers(0, 40, picture.shape, np.uint8)).resize((208, 112))
        for _ in range(9)
    ]
    files = set()
    for _ in range(20):
        litter = [random.bytes(size) for size in random.integers(600, 120_000, 200)]
        del litter
        files.add(Video.from_frames(frames, 2).data)
    assert len(files) == 1
