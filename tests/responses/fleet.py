"""The pipeline and the media that the tests of responses and videos share."""

import base64
from pathlib import Path

import PIL.Image

from omni_pipeline import Image

STAGES = Path(__file__).parent / "stages.py"
WRITE = {
    "name": "write",
    "engine": f"{STAGES}:Answers",
    "accepts": ["text", "image", "audio"],
    "final_output_type": "text",
}
FILM = {
    "name": "film",
    "engine": f"{STAGES}:Films",
    "inputs": [],
    "accepts": ["text", "image"],
    "produces": ["video"],
    "final_output_type": "video",
}


def png(width, height):
    return Image.from_pil(PIL.Image.new("RGB", (width, height))).data


def data_url(file):
    return f"data:application/octet-stream;base64,{base64.b64encode(file).decode()}"
