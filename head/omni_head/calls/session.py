"""A session's settings, and how an update or one response changes them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omni_head.calls.audio_formats import PCM, AudioFormat
from omni_head.calls.channel import Json
from omni_head.calls.input import ServerVad, TurnDetection
from omni_head.calls.items import Id
from omni_head.requests.tools import MAX_TOOLS, Tool, ToolName, check_tool_names
from omni_head.requests.transcription import check_one_language, transcription_params
from omni_head.requests.validation import FrozenStrict, convert
from omni_pipeline import InvalidRequest, SamplingParams, sampling
from omni_pipeline.errors import brief

MAX_SESSION_BYTES = 512 << 10

_READ_ONLY = ("id", "object", "expires_at")  # A client may send back the session that it was given.
_MERGED = ("audio", "input", "output")
_CLEARED_BY_NULL = ("turn_detection", "transcription", "noise_reduction", "tracing")
_FREE_FORM = ("parameters", "metadata")

Modalities = tuple[Literal["text", "audio"], ...]


class Transcription(FrozenStrict, frozen=True, omit_defaults=True):
    model: Id | None = None
    """Any name selects the pipeline's transcribing stage. Clients know only OpenAI's names."""
    language: Annotated[str, Meta(max_length=256)] | None = None
    languages: Annotated[tuple[Id, ...], Meta(max_length=1)] = ()
    prompt: str | None = None
    keywords: tuple[Id, ...] = ()
    delay: Literal["minimal", "low", "medium", "high", "xhigh"] = "medium"

    def __post_init__(self) -> None:
        check_one_language(self.language, self.languages)

    def params(self) -> SamplingParams:
        return transcription_params(self.language, self.languages, self.prompt, self.keywords)


class NoiseReduction(FrozenStrict, frozen=True):
    type: Literal["near_field", "far_field"] = "near_field"


class AudioInput(FrozenStrict, frozen=True):
    format: AudioFormat = PCM
    transcription: Transcription | None = None
    noise_reduction: NoiseReduction | None = None
    turn_detection: TurnDetection | None = ServerVad()


class AudioOutput(FrozenStrict, frozen=True):
    format: AudioFormat = PCM
    voice: Id | None = None
    speed: sampling.Speed | None = None


class AudioSettings(FrozenStrict, frozen=True):
    input: AudioInput = AudioInput()
    output: AudioOutput = AudioOutput()


class TokenLimits(FrozenStrict, frozen=True):
    post_instructions: sampling.MaxTokens | None = None


class RetentionRatio(FrozenStrict, frozen=True):
    type: Literal["retention_ratio"]
    retention_ratio: Annotated[float, Meta(ge=0, le=1)]
    token_limits: TokenLimits = TokenLimits()


class Tracing(FrozenStrict, frozen=True):
    """Labels for OpenAI's dashboard. They are echoed, and nothing else."""

    workflow_name: str | None = None
    group_id: str | None = None
    metadata: dict[str, Any] | None = None


class Session(FrozenStrict, frozen=True, kw_only=True):
    type: Literal["realtime", "transcription"] = "realtime"
    model: Id
    output_modalities: Annotated[Modalities, Meta(min_length=1, max_length=2)] = ("audio",)
    instructions: str = ""
    audio: AudioSettings = AudioSettings()
    tools: Annotated[tuple[Tool, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: Literal["none", "auto", "required"] | ToolName = "auto"
    parallel_tool_calls: bool | None = None
    max_output_tokens: sampling.MaxTokens | Literal["inf"] = "inf"
    truncation: Literal["auto", "disabled"] | RetentionRatio = "auto"
    tracing: Literal["auto"] | Tracing | None = None

    @property
    def size(self) -> int:
        return len(msgspec.json.encode(self))

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    @property
    def reports_transcripts(self) -> bool:
        return self.type == "transcription" or self.audio.input.transcription is not None

    def updated(self, changes: Json, within: str = "session") -> "Session":
        """Raises InvalidRequest. Fields that `changes` leaves out keep their values."""
        changes = {name: value for name, value in without_nulls(changes).items() if name not in _READ_ONLY}
        if changes.get("include") == []:
            del changes["include"]
        if changes.get("type", self.type) == "transcription":
            for name in changes.keys() - {"type", "model", "audio"}:
                param = f"{within}.{brief(name)}"
                raise InvalidRequest(f"{param}: a transcription session does not take it", param=param)
        # Fields that do not change stay structs, which `convert` does not check again.
        fields = _merged(msgspec.structs.asdict(self) | {"audio": msgspec.to_builtins(self.audio)}, changes)
        match fields:
            case {"audio": {"output": {"voice": {"id": name, **others}} as output}} if not others:
                output["voice"] = name
        session = convert(fields, Session, within=within)
        if session.size > MAX_SESSION_BYTES:
            raise InvalidRequest(
                f"{within}: its settings take over {MAX_SESSION_BYTES >> 10} KiB", param=within
            )
        if "tools" in changes or "tool_choice" in changes:
            session._check_tools(within)
        return session

    def _check_tools(self, within: str) -> None:
        chosen = [self.tool_choice] if isinstance(self.tool_choice, ToolName) else []
        check_tool_names(self.tools, chosen, f"{within}.")
        try:
            msgspec.msgpack.encode(self.tools)
        except OverflowError:
            sampling.check_free_form(SamplingParams(tools=tuple(tool.for_chat() for tool in self.tools)))

    def shown(self, id: str, expires_at: int) -> Json:
        """The session as events and client secrets show it."""
        fields: Json = msgspec.structs.asdict(self)
        if self.type == "transcription":
            fields = {"type": self.type, "audio": {"input": self.audio.input}}
        kind = "realtime.transcription_session" if self.type == "transcription" else "realtime.session"
        return {"id": id, "object": kind, "expires_at": expires_at} | fields

    def text_params(self) -> SamplingParams:
        choice: Any = self.tool_choice
        if isinstance(choice, ToolName):
            choice = choice.for_chat()
        tools = () if choice == "none" else tuple(tool.for_chat() for tool in self.tools)
        return SamplingParams(
            max_tokens=None if self.max_output_tokens == "inf" else self.max_output_tokens,
            tools=tools or None,
            tool_choice=choice if tools or choice not in ("auto", "none") else None,
            parallel_tool_calls=self.parallel_tool_calls if tools else None,
        )

    def speech_params(self) -> SamplingParams:
        return SamplingParams(voice=self.audio.output.voice, speed=self.audio.output.speed)


def without_nulls(value: Any) -> Any:
    """Clients send null for a field that they have not set. Only a few fields give it a meaning."""
    if isinstance(value, list):
        return [without_nulls(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: each if name in _FREE_FORM else without_nulls(each)
        for name, each in value.items()
        if each is not None or name in _CLEARED_BY_NULL
    }


def _merged(fields: Json, changes: Json) -> Json:
    return fields | {
        name: _merged(fields[name], value)
        if name in _MERGED and name in fields and isinstance(value, dict)
        else value
        for name, value in changes.items()
    }
