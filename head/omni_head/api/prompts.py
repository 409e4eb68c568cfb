"""Turns a Python caller's prompt into a job, and reports any mistake in it before anything runs."""

import os
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from omni_head.api.parameters import Checked, check_params, params_on
from omni_head.requests.attachments import Attachments
from omni_head.requests.conversation import Messages, read_conversation
from omni_head.requests.job_builder import JobBuilder, StageParams, fed_by_caller, with_speech_params
from omni_head.requests.validation import Strict, convert
from omni_head.requests.voices import recording_stage
from omni_head.scheduling.job import Job
from omni_pipeline import Attachment, Audio, Chunk, InvalidRequest, Message, Prompt, SamplingParams, Video
from omni_pipeline.config.spec import Modality, Seconds
from omni_pipeline.errors import unknown
from omni_pipeline.media.spool import SpoolFile
from omni_pipeline.route import Route, voice_stage
from omni_pipeline.sampling import NO_PARAMS, Natural

PromptLike = str | Mapping[str, Any]
_MODALITIES = typing.get_args(Modality)
_Label = Annotated[str, Meta(max_length=256)]


@dataclass(frozen=True)
class LoRARequest:
    """Has the fields of vLLM's LoRARequest, which is accepted too. `lora_int_id` is not used."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str = ""


class _PromptFields(Strict):
    prompt: str | None = None
    prompt_token_ids: tuple[Natural, ...] | None = None
    messages: Messages | None = None
    multi_modal_data: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    ref_audio: Any = None
    ref_text: str | None = None
    modalities: Any = None
    sampling_params: Any = None
    request_id: _Label | None = None
    session_id: _Label | None = None


class _Routing(Strict):
    request_id: _Label
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)]
    session_id: _Label | None
    timeout_s: Seconds | None
    trace_headers: dict[_Label, Annotated[str, Meta(max_length=4096)]] | None
    data_parallel_rank: Natural | None
    playback: bool


@dataclass(frozen=True)
class Options:
    """The options of one call, which apply to all of its prompts."""

    params: Checked = NO_PARAMS
    modalities: Sequence[str] | str | None = None
    lora: LoRARequest | str | None = None
    priority: int = 0
    session_id: str | None = None
    timeout_s: float | None = None
    trace_headers: Mapping[str, str] | None = None
    data_parallel_rank: int | None = None
    stream: bool = False
    playback: bool = True
    as_chat: bool = False
    """Treat plain text as a user's turn in a chat, and not as a text to continue."""
    folder: Path = field(default_factory=Path)
    max_recording_s: float | None = None
    """For a pipeline that does not set it."""
    on_decoded: Callable[[int], None] = lambda size: None
    """Called often while such a recording is decoded. It may raise to stop that."""


@dataclass(frozen=True)
class Plan:
    job: Job
    choices: int
    lora: LoRARequest | None


def plan(
    job_builder: JobBuilder, given: PromptLike, request_id: str, options: Options, may_spool: bool = True
) -> Plan:
    """Builds a prompt's job, and blocks while media are decoded.

    A `request_id` in the prompt overrides the argument.
    """
    fields = _read_fields(given)
    prompt = _prompt(job_builder, fields, options, may_spool)
    route = job_builder.route_for(prompt, _modalities(fields.modalities or options.modalities))
    is_transcribed = prompt.audio is not None and "text" not in route[0].stage.accepts
    if is_transcribed and not (prompt.messages or prompt.token_ids):
        prompt = _as_turn(prompt)
    params = params_on(route, options.params)
    own_params = check_params(fields.sampling_params)
    if fields.mm_processor_kwargs:
        own_params = check_params({"mm_processor_kwargs": fields.mm_processor_kwargs}).over(own_params)
    for name, own in params_on(route, own_params).items():
        params[name] = own.over(params.get(name, NO_PARAMS))
    if fields.ref_audio is not None or fields.ref_text:
        params = with_speech_params(
            route, params, _recorded_voice(job_builder, fields, route, options.folder)
        )

    routing = convert(
        {name: getattr(options, name, None) for name in _Routing.__struct_fields__}
        | {
            "request_id": fields.request_id or request_id,
            "session_id": fields.session_id or options.session_id,
        },
        _Routing,
    )
    if routing.data_parallel_rank is not None:
        for name, rank in params_on(
            route, SamplingParams(data_parallel_rank=routing.data_parallel_rank)
        ).items():
            params[name] = rank.over(params.get(name, NO_PARAMS))
    _check_text(replace(prompt, audio=None), routing)
    job = job_builder.job(
        routing.request_id,
        prompt,
        route,
        {name: replace(each, n=None) for name, each in params.items()},
        stream=options.stream,
        priority=routing.priority,
        session_id=routing.session_id,
        timeout_s=routing.timeout_s,
        trace_headers=routing.trace_headers,
        playback=routing.playback,
    )
    return Plan(job, _count_choices(params), read_lora(options.lora))


def plan_streamed(
    job_builder: JobBuilder, first: PromptLike, request_id: str, options: Options
) -> tuple[Plan, Chunk]:
    """Builds the job for a streamed prompt, and returns it with the first piece as a chunk.

    The first piece decides the route. The route's first stages read the pieces as their input.
    """
    planned = plan(job_builder, first, request_id, options, may_spool=False)
    prompt = Prompt(messages=(Message("user", ""),) if planned.job.prompt.messages else ())
    job = replace(planned.job, prompt=prompt, route=fed_by_caller(planned.job.route))
    return Plan(job, planned.choices, planned.lora), read_piece(job_builder, first, job, is_first=True)


def read_piece(job_builder: JobBuilder, given: PromptLike, job: Job, is_first: bool = False) -> Chunk:
    fields = _read_fields(given)
    if not is_first and (fields.ref_audio is not None or fields.ref_text):
        raise InvalidRequest("ref_audio: only a prompt's first piece may set the voice", param="ref_audio")
    if fields.messages or fields.prompt_token_ids or set(fields.multi_modal_data or ()) - {"audio"}:
        raise InvalidRequest("prompt: a piece of a streamed prompt is text or audio", param="prompt")
    prompt = _prompt(job_builder, fields, Options(), may_spool=False)
    stage, text = job.route[0].stage, prompt.latest_text
    _check_text(prompt)
    for modality, content in (("text", text), ("audio", prompt.audio)):
        if content and modality not in stage.accepts:
            raise InvalidRequest(f'prompt: stage "{stage.name}" does not accept {modality}', param="prompt")
    return Chunk(text, audio=prompt.audio)


def read_lora(given: Any) -> LoRARequest | None:
    if given is None or isinstance(given, str):
        return None if given is None else LoRARequest(given)
    try:
        return LoRARequest(given.lora_name, given.lora_int_id, lora_location(given.lora_path))
    except AttributeError:
        raise InvalidRequest("lora_request: expected a name or a LoRARequest", param="lora_request") from None


def lora_location(given: str | os.PathLike[str]) -> str:
    """Makes an existing path absolute, since replicas may have another working directory.

    Anything else is returned unchanged, as a hub id.
    """
    where = os.fspath(given)
    return str(Path(where).absolute()) if where and Path(where).exists() else where


def _read_fields(given: object) -> _PromptFields:
    if isinstance(given, str):
        return _PromptFields(prompt=given)
    if not isinstance(given, Mapping):
        raise InvalidRequest(f"prompt: expected text or a dict, got {type(given).__name__}", param="prompt")
    for key in given.keys() - set(_PromptFields.__struct_fields__):
        raise InvalidRequest(unknown("key", key, _PromptFields.__struct_fields__), param=str(key))
    return convert(dict(given), _PromptFields)


def _recorded_voice(
    job_builder: JobBuilder, fields: _PromptFields, route: Route, folder: Path
) -> SamplingParams:
    from omni_head.api import media

    if fields.ref_audio is None:
        raise InvalidRequest('ref_text: it needs "ref_audio"', param="ref_text")
    if (stage := voice_stage(route)) is None:
        raise InvalidRequest("ref_audio: this request asks for no speech", param="ref_audio")
    _check_text(fields.ref_text)
    rate = recording_stage(job_builder.head, job_builder.version, stage).input_sample_rate
    sample = media.read_voice(fields.ref_audio, fields.ref_text, rate, folder)
    return SamplingParams(voice_sample=sample)


def _prompt(job_builder: JobBuilder, fields: _PromptFields, options: Options, may_spool: bool) -> Prompt:
    as_chat, folder = options.as_chat, options.folder
    if fields.messages and (fields.prompt or fields.prompt_token_ids):
        raise InvalidRequest('give "messages" or a prompt, not both', param="messages")
    if fields.prompt is None and not (fields.prompt_token_ids or fields.messages or fields.multi_modal_data):
        raise InvalidRequest(
            'a prompt needs "prompt", "prompt_token_ids", "messages" or media', param="prompt"
        )
    # As in vLLM, if both token ids and text are given, only the token ids are used.
    prompt = (
        Prompt(token_ids=fields.prompt_token_ids) if fields.prompt_token_ids else Prompt(fields.prompt or "")
    )
    videos: tuple[Video, ...] = ()
    for kind, given in (fields.multi_modal_data or {}).items():
        from omni_head.api import media

        if kind == "audio":
            prompt = replace(prompt, audio=_audio(job_builder, given, options, may_spool))
        elif kind == "image":
            prompt = replace(prompt, images=media.read_images(given, folder))
        elif kind == "video":
            videos = media.read_videos(given, folder)
        else:
            problem = unknown("modality", kind, ("audio", "image", "video"))
            raise InvalidRequest(f"multi_modal_data: {problem}", param="multi_modal_data")
    if fields.messages:
        conversation = read_conversation(fields.messages, Attachments(job_builder.sample_rate))
        return _as_turn(prompt, conversation, videos)
    if videos and prompt.token_ids:
        raise InvalidRequest("a video needs text or messages, and not token ids", param="multi_modal_data")
    if videos:
        return _as_turn(prompt, None, videos)
    return _as_turn(prompt) if (as_chat or fields.prompt is None) and not prompt.token_ids else prompt


def _audio(job_builder: JobBuilder, given: Any, options: Options, may_spool: bool) -> Audio:
    from omni_head.api import media

    pipeline, sample_rate = job_builder.pipeline, job_builder.sample_rate()
    if not (may_spool and (max_s := pipeline.max_recording_s or options.max_recording_s)):
        return media.read_audio(given, sample_rate, options.folder)
    overflow = SpoolFile(job_builder.head.spool, job_builder.head.pipelines.limits.max_spool_mib)
    return media.read_recording(given, sample_rate, options.folder, overflow, max_s, options.on_decoded)


def _as_turn(raw: Prompt, conversation: Prompt | None = None, videos: Sequence[Video] = ()) -> Prompt:
    """Puts a raw prompt's media into the last turn of a conversation, or of a new one that has its text."""
    conversation = conversation or Prompt(messages=(Message("user", raw.text),))
    if raw.audio and conversation.audio:
        raise InvalidRequest("the last message has audio already", param="multi_modal_data")
    *earlier, last = conversation.messages
    added = [Attachment(0, image) for image in raw.images] + [Attachment(0, video=each) for each in videos]
    last = replace(last, attachments=(*added, *last.attachments))
    return replace(conversation, messages=(*earlier, last), audio=raw.audio or conversation.audio)


def _modalities(given: Any) -> tuple[Modality, ...] | None:
    names = given if given is None or isinstance(given, list | tuple | set) else [given]
    for name in names or ():
        if name not in _MODALITIES:
            raise InvalidRequest(unknown("modality", name, _MODALITIES), param="modalities")
    return tuple(sorted(set(names))) if names else None


def _count_choices(params: StageParams) -> int:
    counts = {each.n for each in params.values() if each.n} - {1}
    if len(counts) > 1:
        raise InvalidRequest("n: it is the number of answers, so stages cannot differ in it", param="n")
    return max(counts, default=1)


def _check_text(*values: object) -> None:
    try:
        msgspec.msgpack.encode(values)
    except UnicodeError as error:
        raise InvalidRequest(f"not valid Unicode: {error}", param="prompt") from None
