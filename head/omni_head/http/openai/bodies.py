"""Request bodies. An unsupported field is refused unless it has its default value, as in `store: false`."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta

from omni_head.requests.conversation import Messages
from omni_head.requests.transcription import check_one_language, transcription_params
from omni_head.requests.validation import Strict, convert, decode_json
from omni_pipeline import InvalidRequest, Prompt, SamplingParams, sampling
from omni_pipeline.config.spec import Seconds
from omni_pipeline.errors import brief, unknown

ANY_VALUE = None
MAX_PROMPTS = 2048
MAX_IMAGES = 16
_NULL = msgspec.Raw(b"null")
_ANY_JSON = msgspec.json.Decoder()

ShortText = Annotated[str, Meta(min_length=1, max_length=32_768)]
Name = Annotated[str, Meta(max_length=256)]


class Body(Strict, kw_only=True):
    model: str
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] = 0
    timeout_s: Seconds | None = None
    return_metrics: bool = False

    inert: ClassVar[dict[str, tuple[Any, ...] | None]] = {}
    """OpenAI's unsupported fields, each with the values besides null that are accepted for it."""


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class TextBody(Body, kw_only=True):
    n: sampling.Choices = 1
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: dict[str, Any] | None = None
    max_tokens: sampling.MaxTokens | None = None
    temperature: sampling.Temperature | None = None
    top_p: sampling.TopP | None = None
    presence_penalty: sampling.Penalty | None = None
    frequency_penalty: sampling.Penalty | None = None
    logit_bias: sampling.LogitBias | None = None
    stop: sampling.Stop | None = None
    seed: sampling.Seed | None = None
    # vLLM's additions
    min_tokens: sampling.Natural | None = None
    top_k: sampling.TopK | None = None
    min_p: sampling.TopP | None = None
    repetition_penalty: sampling.RepetitionPenalty | None = None
    allowed_token_ids: tuple[sampling.Natural, ...] | None = None
    bad_words: tuple[str, ...] | None = None
    stop_token_ids: tuple[sampling.Natural, ...] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    ignore_eos: bool | None = None
    structured_outputs: dict[str, Any] | None = None

    inert: ClassVar = {"user": ANY_VALUE}

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def sampling_params(self, **others: Any) -> SamplingParams:
        params = SamplingParams(
            response_format=self.response_format,
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            stop=self.stop,
            seed=self.seed,
            min_tokens=self.min_tokens,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            allowed_token_ids=self.allowed_token_ids,
            bad_words=self.bad_words,
            stop_token_ids=self.stop_token_ids,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            ignore_eos=self.ignore_eos,
            structured_outputs=self.structured_outputs,
            **others,
        )
        has_free_form = params.response_format or params.structured_outputs or params.chat_template_kwargs
        if has_free_form or params.tools or params.tool_choice:
            try:  # The depth is already checked. Encoding finds oversized integers faster than Python can.
                msgspec.msgpack.encode(params)
            except OverflowError:
                sampling.check_free_form(params)
        return params


class CompletionBody(TextBody, kw_only=True):
    prompt: str | list[Any]
    logprobs: sampling.TopLogprobs | None = None

    inert: ClassVar = TextBody.inert | {"best_of": (1,), "echo": (False,), "suffix": ("",)}


class VoiceId(Strict):
    id: Name


def voice_name(voice: str | VoiceId | None) -> str | None:
    return voice.id if isinstance(voice, VoiceId) else voice


class AudioOptions(Strict):
    format: Literal["wav", "pcm16", "mp3", "opus", "aac", "flac"] | None = None
    voice: Name | VoiceId | None = None


Modalities = Annotated[tuple[Literal["text", "audio"], ...], Meta(min_length=1, max_length=2)]


class VideoOptions(Strict, omit_defaults=True):
    use_audio_in_video: bool | None = None
    fps: sampling.FrameRate | None = None


class ChatBody(TextBody, kw_only=True):
    messages: Messages
    max_completion_tokens: sampling.MaxTokens | None = None
    modalities: Modalities | None = None
    audio: AudioOptions | None = None
    playback: bool = True
    logprobs: bool | None = None
    top_logprobs: sampling.TopLogprobs | None = None
    tools: tuple[dict[str, Any], ...] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: VideoOptions | None = None
    reasoning_effort: sampling.ReasoningEffort | None = None
    verbosity: sampling.Verbosity | None = None
    service_tier: sampling.ServiceTier | None = None

    inert: ClassVar = TextBody.inert | {
        **dict.fromkeys(("metadata", "safety_identifier", "prompt_cache_key"), ANY_VALUE),
        **dict.fromkeys(("moderation", "prediction"), ()),
        **dict.fromkeys(("prompt_cache_options", "prompt_cache_retention", "web_search_options"), ()),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "store": (False,),
    }


class EmbeddingBody(Body, kw_only=True):
    input: str | list[Any]
    dimensions: sampling.Dimensions | None = None
    encoding_format: Literal["float", "base64"] = "float"

    inert: ClassVar = {"user": ANY_VALUE}


class ImageBody(Body, kw_only=True):
    model: str = ""  # OpenAI requires it on every route but these.
    prompt: ShortText
    n: Annotated[int, Meta(ge=1, le=10)] = 1
    size: Annotated[str, Meta(pattern=r"^(auto|\d{1,6}x\d{1,6})\Z")] = "auto"
    output_format: sampling.ImageFormat = "png"
    output_compression: Annotated[int, Meta(ge=0, le=100)] | None = None
    stream: bool = False
    partial_images: sampling.PartialImages = 0
    seed: sampling.Seed | None = None
    negative_prompt: Annotated[str, Meta(max_length=32_768)] | None = None
    num_inference_steps: sampling.Steps | None = None
    guidance_scale: sampling.Guidance | None = None

    inert: ClassVar = {
        **dict.fromkeys(("safety_identifier", "user"), ANY_VALUE),
        **dict.fromkeys(("complexity", "frame_count", "frame_duration_ms", "style", "svg"), ()),
        "background": ("auto", "opaque"),
        "moderation": ("auto", "low"),
        "quality": ("auto", "standard"),
        "response_format": ("b64_json",),
    }


class LinkedImage(Strict):
    image_url: str


class ImageEditBody(ImageBody, kw_only=True):
    images: Annotated[tuple[LinkedImage, ...], Meta(max_length=MAX_IMAGES)] = ()
    mask: LinkedImage | None = None
    strength: sampling.Strength | None = None

    inert: ClassVar = ImageBody.inert | {
        **dict.fromkeys(("encrypted_edit_state", "markup", "previous_request_id"), ()),
        "input_fidelity": ("low",),
        "store": (False, "false"),
    }


SpeechFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]


class SpeechFields(Body, kw_only=True):
    """What a request for speech and the settings of a speech stream have in common."""

    model: str = ""  # vLLM-Omni's clients may leave it out.
    voice: Name | VoiceId | None = None
    instructions: Annotated[str, Meta(max_length=4096)] | None = None
    speed: sampling.Speed | None = None
    playback: bool = True
    # vLLM-Omni's additions
    task_type: sampling.SpeechTask | None = None
    language: Name | None = None
    ref_audio: str | None = None
    ref_text: str | None = None
    x_vector_only_mode: bool | None = None
    max_new_tokens: sampling.MaxTokens | None = None
    seed: sampling.Seed | None = None

    inert: ClassVar = {
        **dict.fromkeys(("initial_codec_chunk_frames", "non_streaming_mode", "speaker_embedding"), ()),
        "extra_params": ({},),
        "sample_rate": (24_000,),
        "word_timestamps": (False,),
    }


class SpeechBody(SpeechFields, kw_only=True):
    input: Annotated[str, Meta(max_length=32_768)]
    response_format: SpeechFormat = "mp3"
    stream_format: Literal["audio", "sse"] | None = None
    stream: bool = False

    @property
    def wants_events(self) -> bool:
        return self.stream_format == "sse" if self.stream_format else self.stream


class TranslationBody(Body, kw_only=True):
    language: Name | None = None
    prompt: str | None = None
    temperature: sampling.Temperature | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False

    def params(self) -> SamplingParams:
        return transcription_params(self.language, (), self.prompt, ())


class TranscriptionBody(TranslationBody, kw_only=True):
    languages: Annotated[tuple[Name, ...], Meta(max_length=1)] = ()
    keywords: tuple[Name, ...] = ()
    timestamp_granularities: tuple[Literal["segment", "word"], ...] = ()

    inert: ClassVar = {
        **dict.fromkeys(("include", "known_speaker_names", "known_speaker_references"), ()),
        "chunking_strategy": ("auto",),
    }

    def __post_init__(self) -> None:
        check_one_language(self.language, self.languages)

    def params(self) -> SamplingParams:
        return transcription_params(self.language, self.languages, self.prompt, self.keywords)


B = TypeVar("B", bound=Body)


class Parser(Generic[B]):
    def __init__(self, body: type[B]) -> None:
        self._body = body
        self._decoder = msgspec.json.Decoder(body)

    def from_json(self, data: bytes) -> B:
        try:
            return self._decoder.decode(data)
        except (ValueError, RecursionError):
            pass  # The slower path below accepts nulls and `inert` fields, and explains any real mistake.
        # The values stay unparsed, since parsing a large one twice would pause other clients.
        fields = read_object(data, msgspec.Raw)
        self._check_names(fields, lambda raw: decode_json(raw, _ANY_JSON))
        known = {
            name: raw for name in self._body.__struct_fields__ if (raw := fields.get(name, _NULL)) != _NULL
        }
        return decode_json(msgspec.json.encode(known), self._decoder)

    def from_form(self, fields: dict[str, Any]) -> B:
        self._check_names(fields, lambda value: value)
        known = {name: fields[name] for name in self._body.__struct_fields__ if name in fields}
        return convert(known, self._body, strict=False)

    def _check_names(self, fields: dict[str, Any], value_of: Callable[[Any], Any]) -> None:
        known, inert = self._body.__struct_fields__, self._body.inert
        for name, given in fields.items():
            if name not in known and name not in inert:
                raise InvalidRequest(unknown("parameter", name, known), param=brief(name))
            if (harmless := inert.get(name)) is not None and not _among(value_of(given), (None, *harmless)):
                but = f", other than as {msgspec.json.encode(harmless[0]).decode()}" if harmless else ""
                raise InvalidRequest(f'"{name}" is not supported{but}', param=name)


def read_object(data: bytes, values: Any = Any) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, values])
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body must be a JSON object: {error}") from None


def _among(value: Any, harmless: tuple[Any, ...]) -> bool:
    return any(value == other and isinstance(value, bool) == isinstance(other, bool) for other in harmless)


def read_prompts(given: str | list[Any], param: str) -> list[Prompt]:
    """Reads the prompts from a text, a list of token ids, or a list of either."""
    if isinstance(given, str):
        return [Prompt(given)]
    several = given if given and isinstance(given[0], str | list) else [given]
    if len(several) > MAX_PROMPTS:
        raise InvalidRequest(f"{param}: at most {MAX_PROMPTS} in one request", param=param)
    if not all(isinstance(each, str) or _are_token_ids(each) for each in several):
        raise InvalidRequest(
            f"{param}: expected a text, a list of token ids, or a list of either", param=param
        )
    return [Prompt(each) if isinstance(each, str) else Prompt(token_ids=tuple(each)) for each in several]


def _are_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(n) is int and 0 <= n < 2**31 for n in value)
