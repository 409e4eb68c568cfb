"""Request bodies. A field that is not obeyed is refused, unless its value asks for nothing."""

import re
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta

from omni_pipeline import InvalidRequest, SamplingParams
from omni_pipeline.errors import unknown
from omni_pipeline.sampling import MaxTokens, Seed, Speed, Stop, Temperature, TopK, TopP
from omni_pipeline.spec import Seconds

ANY_VALUE = None


class _Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Body(_Strict, kw_only=True):
    model: str
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] = 0
    timeout_s: Seconds | None = None

    inert: ClassVar[dict[str, tuple[Any, ...] | None]] = {}
    """OpenAI's other fields, each with the values besides null that leave the answer as it is."""


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class TextBody(Body, kw_only=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: MaxTokens | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    stop: Stop | None = None
    seed: Seed | None = None
    ignore_eos: bool | None = None

    inert: ClassVar = {
        "user": ANY_VALUE,
        "n": (1,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "logit_bias": ({},),
    }

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def sampling_params(self) -> SamplingParams:
        return SamplingParams(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=self.stop or None,
            seed=self.seed,
            ignore_eos=self.ignore_eos or None,
        )


class CompletionBody(TextBody, kw_only=True):
    prompt: str | list[Any]

    inert: ClassVar = TextBody.inert | {"best_of": (1,), "echo": (False,), "logprobs": (), "suffix": ("",)}


class TextPart(_Strict, tag="text"):
    text: str


class InputAudio(_Strict):
    data: bytes
    format: str | None = None  # The file itself says.


class AudioPart(_Strict, tag="input_audio"):
    input_audio: InputAudio


class EarlierAudio(msgspec.Struct):
    transcript: str | None = None


class ChatMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart | AudioPart] | None = None
    # These are in a message that the client has received, and so may send back.
    audio: EarlierAudio | None = None
    annotations: Any = None
    parsed: Any = None
    name: None = None
    tool_call_id: None = None
    refusal: None = None
    function_call: None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None


class AudioOptions(_Strict):
    format: Literal["wav", "pcm16", "mp3", "opus", "aac", "flac"] | None = None
    voice: str | None = None


class ChatBody(TextBody, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: MaxTokens | None = None
    modalities: Annotated[tuple[Literal["text", "audio"], ...], Meta(min_length=1, max_length=2)] | None = (
        None
    )
    audio: AudioOptions | None = None

    inert: ClassVar = TextBody.inert | {
        **dict.fromkeys(
            ("metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"), ANY_VALUE
        ),
        **dict.fromkeys(
            ("moderation", "prediction", "reasoning_effort", "verbosity", "web_search_options"), ()
        ),
        **dict.fromkeys(("prompt_cache_options", "prompt_cache_retention"), ()),
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "response_format": ({"type": "text"},),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }


class SpeechBody(Body, kw_only=True):
    input: Annotated[str, Meta(min_length=1)]
    voice: str | None = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: Speed = 1

    inert: ClassVar = {"instructions": ("",), "stream_format": ("audio",)}


class TranscriptionBody(Body, kw_only=True):
    language: str | None = None
    prompt: str | None = None
    temperature: Temperature = 0
    response_format: Literal["json", "text"] = "json"

    inert: ClassVar = {
        **dict.fromkeys(("include", "keywords", "languages", "timestamp_granularities"), ()),
        **dict.fromkeys(("known_speaker_names", "known_speaker_references"), ()),
        "chunking_strategy": ("auto",),
        "stream": ("false",),
    }


B = TypeVar("B", bound=Body)


class Parser(Generic[B]):
    def __init__(self, body: type[B]) -> None:
        self._body = body
        self._decoder = msgspec.json.Decoder(body)

    def from_json(self, data: bytes) -> B:
        try:
            return self._decoder.decode(data)
        except (ValueError, RecursionError):
            pass  # Either it has inert fields, or the slower road will say what is wrong.
        try:
            fields = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"the body must be a JSON object: {error}") from None
        return self.from_fields(fields, strict=True)

    def from_fields(self, fields: dict[str, Any], *, strict: bool) -> B:
        """Unless `strict`, numbers may be text, as they are in a form."""
        known, inert = self._body.__struct_fields__, self._body.inert
        for name, value in fields.items():
            if name not in known and name not in inert:
                raise InvalidRequest(unknown("parameter", name, known), param=name)
            if (
                value is not None
                and (harmless := inert.get(name)) is not None
                and not _among(value, harmless)
            ):
                raise InvalidRequest(f'"{name}" is not supported', param=name)
        given = {name: value for name, value in fields.items() if name in known and value is not None}
        try:
            return msgspec.convert(given, self._body, strict=strict)
        except msgspec.ValidationError as error:
            raise _naming_the_field(error) from None


def _among(value: Any, harmless: tuple[Any, ...]) -> bool:
    return any(value == other and isinstance(value, bool) == isinstance(other, bool) for other in harmless)


def _naming_the_field(error: msgspec.ValidationError) -> InvalidRequest:
    problem, _, place = str(error).partition(" - at `$")
    param = place.strip(".`")
    if field := re.fullmatch(r"Object (missing required|contains unknown) field `(.*)`", problem):
        param = f"{param}.{field[2]}".lstrip(".")
        problem = "it is required" if field[1] == "missing required" else "it is not supported"
    elif value := re.fullmatch(r"Invalid (?:enum )?value (.*)", problem):
        problem = f"{value[1]} is not supported"
    return InvalidRequest(f"{param}: {problem[0].lower()}{problem[1:]}", param=param)
