"""The body of a request for a video: OpenAI's fields, and vLLM-Omni's additions."""

import math
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from omni_head.http.openai.bodies import ANY_VALUE, Body, LinkedImage, ShortText, read_object
from omni_pipeline import InvalidRequest, SamplingParams, sampling
from omni_pipeline.formats import MAX_PIXELS

DEFAULT_FPS = 24  # vLLM-Omni's. Only a replica knows its model's own rate.

_Side = Annotated[int, Meta(ge=1, le=999_999)]
_Seconds = (
    Annotated[str, Meta(pattern=r"^[0-3]?\d{1,2}(\.\d{1,6})?\Z")] | Annotated[float, Meta(ge=0, lt=400)]
)
"""Under 400, so that at the highest frame rate they make no more frames than a request may ask for."""
_URL_STARTS = (b"data:", b"http://", b"https://")


class VideoBody(Body, kw_only=True):
    model: str = ""
    prompt: ShortText
    input_reference: LinkedImage | None = None
    seconds: _Seconds | None = None
    size: Annotated[str, Meta(pattern=r"^(auto|[1-9]\d{0,5}x[1-9]\d{0,5})\Z")] = "auto"
    # vLLM-Omni's additions
    image_reference: LinkedImage | None = None
    width: _Side | None = None
    height: _Side | None = None
    num_frames: sampling.Frames | None = None
    fps: sampling.FrameRate | None = None
    seed: sampling.Seed | None = None
    negative_prompt: Annotated[str, Meta(max_length=32_768)] | None = None
    num_inference_steps: sampling.Steps | None = None
    guidance_scale: sampling.Guidance | None = None

    inert: ClassVar = {
        "user": ANY_VALUE,
        **dict.fromkeys(("audio_reference", "video_reference", "video_params", "extra_params", "lora"), ()),
        **dict.fromkeys(("boundary_ratio", "flow_shift", "guidance_scale_2", "true_cfg_scale"), ()),
        **dict.fromkeys(("enable_frame_interpolation", "generate_sound"), (False, "false")),
        "num_outputs_per_prompt": (1, "1"),
    }

    def reference_urls(self) -> list[tuple[str, str]]:
        """Each with its field's name."""
        given = {"input_reference": self.input_reference, "image_reference": self.image_reference}
        return [(image.image_url, f"{name}.image_url") for name, image in given.items() if image]

    def video_params(self, defaults: SamplingParams) -> SamplingParams:
        if self.return_metrics:
            raise InvalidRequest("return_metrics: a video's job has none", param="return_metrics")
        frames, fps = self._frames_and_rate(defaults)
        return SamplingParams(
            size=self._size(),
            num_frames=frames,
            fps=fps,
            seed=self.seed,
            negative_prompt=self.negative_prompt,
            num_inference_steps=self.num_inference_steps,
            guidance_scale=self.guidance_scale,
        )

    def _size(self) -> str | None:
        size = None if self.size == "auto" else self.size
        if self.width or self.height:
            if not (self.width and self.height):
                raise InvalidRequest(
                    "width and height go together", param="height" if self.width else "width"
                )
            if size not in (None, sides := f"{self.width}x{self.height}"):
                raise InvalidRequest("size differs from width and height; give one", param="size")
            size = sides
        if size and math.prod(map(int, size.split("x"))) > MAX_PIXELS:
            raise InvalidRequest(f"size: {size} is over {MAX_PIXELS:,} pixels", param="size")
        return size

    def _frames_and_rate(self, defaults: SamplingParams) -> tuple[int | None, float | None]:
        if self.seconds is None:
            return self.num_frames, self.fps
        fps = self.fps or defaults.fps or DEFAULT_FPS
        frames = round(float(self.seconds) * fps)
        if self.num_frames not in (None, frames):
            problem = (
                f"at {fps:g} frames a second they make {frames} frames, but num_frames is {self.num_frames}"
            )
            raise InvalidRequest(f"seconds: {problem}; give one", param="seconds")
        if not frames:
            raise InvalidRequest("seconds: it is too short for one frame", param="seconds")
        return frames, fps


def fields_of_form(fields: dict[str, Any], references: list[bytes]) -> tuple[dict[str, Any], list[bytes]]:
    """Gives a form's references by URL the shape that they have in JSON. Returns the fields and the files.

    OpenAI's clients send one as the field `input_reference[image_url]`, and vLLM-Omni's as a JSON text.
    """
    if isinstance(text := fields.get("image_reference"), str):
        try:
            fields["image_reference"] = read_object(text.encode())
        except InvalidRequest:
            raise InvalidRequest(
                'image_reference: expected {"image_url": URL}', param="image_reference"
            ) from None
    if len(references) == 1 and references[0].startswith(_URL_STARTS):
        return fields | {"input_reference": {"image_url": references[0].decode(errors="replace")}}, []
    return fields, references
