"""The stages of stages.py, as a pipeline file names them."""

from pathlib import Path

from tests.cluster import custom


def stage(class_name, name, **keys):
    return {"name": name, "engine": f"{Path(__file__).with_name('stages.py')}:{class_name}", **keys}


STUDIO = (
    stage("Listens", "listen", accepts=["audio"]),
    stage("Echoes", "think", final_output_type="text", max_concurrency=2),
    custom("Hums", "speak", final_output_type="audio"),
    stage("Sketches", "paint", inputs=[], accepts=["text", "image"], final_output_type="image"),
)
