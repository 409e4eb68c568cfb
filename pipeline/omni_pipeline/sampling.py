"""How a stage should answer one request."""

from __future__ import annotations

import hashlib
from itertools import compress, repeat
from operator import is_not
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omni_pipeline.chunk import Audio, Image
from omni_pipeline.errors import InvalidRequest

MaxTokens = Annotated[int, Meta(ge=1, le=2**31)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopP = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Speed = Annotated[float, Meta(ge=0.25, le=4)]
Choices = Annotated[int, Meta(ge=1, le=128)]
Natural = Annotated[int, Meta(ge=0, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(gt=0, le=100)]
TopLogprobs = Annotated[int, Meta(ge=0, le=1000)]
LogitBias = dict[Natural, Annotated[float, Meta(ge=-100, le=100)]]
Dimensions = Annotated[int, Meta(ge=1, lt=2**31)]
Size = Annotated[str, Meta(pattern=r"^\d{1,6}x\d{1,6}$")]
Steps = Annotated[int, Meta(ge=1, le=1000)]
Guidance = Annotated[float, Meta(ge=0, le=100)]
Strength = Annotated[float, Meta(gt=0, le=1)]
Frames = Annotated[int, Meta(ge=1, le=100_000)]
FrameRate = Annotated[float, Meta(ge=0.1, le=240)]
PartialImages = Annotated[int, Meta(ge=0, le=3)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
ServiceTier = Annotated[str, Meta(max_length=64)]
ImageFormat = Literal["png", "jpeg", "webp"]
SpeechTask = Literal["CustomVoice", "VoiceDesign", "Base"]
_StopString = Annotated[str, Meta(min_length=1, max_length=256)]
Stop = _StopString | Annotated[tuple[_StopString, ...], Meta(max_length=16)]

VOICE_PARAMS = ("voice", "voice_sample", "instructions", "task_type", "speed", "language")
"""The parameters that say how to speak."""

HINTS = ("reasoning_effort", "verbosity", "service_tier", "instructions", "partial_images")
"""Parameters that do not change what an answer means. A request goes on if no stage honours them."""

# OpenAI's clients must name a voice, and know only these. Each selects the stage's default voice.
DEFAULT_VOICE_NAMES = (
    *("default", "alloy", "ash", "ballad", "cedar", "coral", "echo"),
    *("fable", "marin", "nova", "onyx", "sage", "shimmer", "verse"),
)


class VoiceSample(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A recording of a voice to imitate. Make one with `VoiceSample.of`."""

    digest: str
    """Equal for equal `audio` and `text`, so a stage can cache what it derives from them."""
    audio: Audio
    text: str | None = None
    """What the recording says. With None, only the sound of the voice is imitated."""

    @classmethod
    def of(cls, audio: Audio, text: str | None = None) -> VoiceSample:
        digest = hashlib.sha256(msgspec.msgpack.encode((audio.sample_rate, text)))
        digest.update(audio.pcm)
        return cls(digest.hexdigest(), audio, text)

    @property
    def size(self) -> int:
        return len(self.audio.pcm) + len(self.text or "")


class TokenizerCall(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Asks a stage to run only its tokenizer, as /tokenize and /detokenize do. The answer is JSON text."""

    decodes: bool = False
    add_special_tokens: bool = True
    add_generation_prompt: bool = True
    return_token_strs: bool = False


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A field left at None takes its value from the stage's `default_sampling_params`, or else its engine."""

    n: Choices | None = None
    seed: Seed | None = None
    lora: str | None = None
    data_parallel_rank: Natural | None = None
    extra: dict[str, Any] | None = None

    # Text
    max_tokens: MaxTokens | None = None
    min_tokens: Natural | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: TopP | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: LogitBias | None = None
    allowed_token_ids: tuple[Natural, ...] | None = None
    bad_words: tuple[str, ...] | None = None
    stop: Stop | None = None
    stop_token_ids: tuple[Natural, ...] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    ignore_eos: bool | None = None
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    tools: tuple[dict[str, Any], ...] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None
    verbosity: Verbosity | None = None
    service_tier: ServiceTier | None = None
    tokenizer_call: TokenizerCall | None = None

    # Speech
    voice: str | None = None
    voice_sample: VoiceSample | None = None
    instructions: str | None = None
    task_type: SpeechTask | None = None
    speed: Speed | None = None
    language: str | None = None
    initial_prompt: str | None = None
    timestamps: bool | None = None
    word_timestamps: bool | None = None
    translate: bool | None = None

    # Embeddings
    dimensions: Dimensions | None = None

    # Reranking
    query: str | None = None
    truncate_prompt_tokens: TopK | None = None

    # Images and video
    size: Size | None = None
    negative_prompt: str | None = None
    num_inference_steps: Steps | None = None
    guidance_scale: Guidance | None = None
    strength: Strength | None = None
    mask: Image | None = None
    partial_images: PartialImages | None = None
    output_format: ImageFormat | None = None
    num_frames: Frames | None = None
    fps: FrameRate | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def given(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def given_names(self) -> tuple[str, ...]:
        return tuple(
            compress(self.__struct_fields__, map(is_not, msgspec.structs.astuple(self), repeat(None)))
        )

    def over(self, defaults: SamplingParams) -> SamplingParams:
        return self if defaults == NO_PARAMS else msgspec.structs.replace(defaults, **self.given())


NO_PARAMS = SamplingParams()

# These values need no support from a stage, so they are accepted even if no stage honours the parameter.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("min_tokens", "min_p", "presence_penalty", "frequency_penalty"), (0,)),
    **dict.fromkeys(("repetition_penalty", "speed"), (1,)),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "stop", "stop_token_ids", "tools"), ((),)),
    **dict.fromkeys(("logit_bias", "chat_template_kwargs", "mm_processor_kwargs", "extra"), ({},)),
    **dict.fromkeys(("ignore_eos", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("word_timestamps", "translate"), (False,)),
    "skip_special_tokens": (True,),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    **dict.fromkeys(("negative_prompt", "instructions"), ("",)),
    "output_format": ("png", "jpeg", "webp"),  # The HTTP API converts an image from any format.
    "timestamps": (True, False),  # If a stage gives none, the HTTP API returns one segment for all the audio.
    "voice": DEFAULT_VOICE_NAMES,
    "service_tier": ("auto", "default"),
    "partial_images": (0,),
    "task_type": ("CustomVoice",),
    "language": ("Auto", "auto"),
}
MAX_DEPTH = 100


def asks_for_nothing(name: str, value: Any) -> bool:
    return value in _NEUTRAL_VALUES.get(name, ())


def can_be_ignored(name: str, value: Any) -> bool:
    """Whether a request with this parameter may go on if no stage honours it."""
    return name in HINTS or asks_for_nothing(name, value)


def check_free_form(params: SamplingParams) -> SamplingParams:
    """Checks that the fields which may hold any value can be sent to a replica. Raises InvalidRequest."""
    for name, value in params.given().items():
        if isinstance(value, dict | tuple) and (problem := _unsendable(value, 0)):
            raise InvalidRequest(f"{name}: {problem}", param=name)
    return params


def _unsendable(value: Any, depth: int) -> str | None:
    if isinstance(value, dict | list | tuple):
        if depth > MAX_DEPTH:
            return f"nested more than {MAX_DEPTH} deep"
        inner = (*value, *value.values()) if isinstance(value, dict) else value
        return next(filter(None, (_unsendable(each, depth + 1) for each in inner)), None)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return "a number does not fit in 64 bits"
    return None
