"""Turns the fields that say how to speak into each stage's parameters."""

import asyncio

from omni_head.http.links import fetch_links
from omni_head.http.openai.bodies import SpeechFields, voice_name
from omni_head.requests import voices
from omni_head.requests.attachments import Attachments, is_inline
from omni_head.requests.decoders import OnProgress, decode
from omni_head.requests.job_builder import StageParams, params_for
from omni_head.requests.reply import Reply
from omni_pipeline import InvalidRequest, SamplingParams, VoiceSample
from omni_pipeline.config.spec import StageSpec
from omni_pipeline.config.versions import Version
from omni_pipeline.route import Route


async def speech_params(
    fields: SpeechFields, route: Route, reply: Reply, version: Version, tenant: str
) -> StageParams:
    """A recording counts in the memory budget as `reply`'s."""
    sample = None
    stage = voices.recording_stage(reply.head, version, route[0].stage)
    if fields.ref_audio or fields.ref_text or fields.x_vector_only_mode:
        sample = await _sample(fields, stage, reply, version, tenant)
    elif fields.x_vector_only_mode is False:
        sample = await voices.uploaded_sample(reply.head, version, tenant, stage, voice_name(fields.voice))
        if sample:
            _check_transcript(fields, sample.text)
    asked = SamplingParams(
        voice=None if sample else voice_name(fields.voice),  # OpenAI's clients must always name a voice.
        voice_sample=sample,
        instructions=fields.instructions or None,
        task_type=fields.task_type,
        language=fields.language or None,
        speed=fields.speed,
        max_tokens=fields.max_new_tokens,
        seed=fields.seed,
    )
    params = params_for(route, "audio", asked)
    if fields.seed is not None:  # A vocoder may draw noise too.
        later = (step.stage.name for step in route[1:] if not step.stage.fixed_sampling_params)
        params |= dict.fromkeys(later, SamplingParams(seed=fields.seed))
    return params


async def _sample(
    fields: SpeechFields, stage: StageSpec, reply: Reply, version: Version, tenant: str
) -> VoiceSample:
    text = None if fields.x_vector_only_mode else voices.read_transcript(fields.ref_text)
    if not (url := fields.ref_audio):
        uploaded = await voices.uploaded_sample(reply.head, version, tenant, stage, voice_name(fields.voice))
        if uploaded is None:
            param = "ref_text" if fields.ref_text else "x_vector_only_mode"
            raise InvalidRequest(f"{param}: it needs ref_audio, or an uploaded voice", param=param)
        _check_transcript(fields, text)
        return await asyncio.to_thread(VoiceSample.of, uploaded.audio, text)
    _check_transcript(fields, text)
    fetched = {}
    if not is_inline(url):
        fetching = fetch_links([(url, "ref_audio")], version.pipeline.media_hosts, reply.hold)
        fetched = await reply.prepare(fetching, "its links were fetched")

    def work(on_progress: OnProgress) -> VoiceSample:
        file = Attachments(lambda: stage.input_sample_rate, fetched).file_at(url, "ref_audio")
        return voices.decode_sample(file, text, stage.input_sample_rate, "ref_audio", on_progress)

    return await decode(reply, work)


def _check_transcript(fields: SpeechFields, text: str | None) -> None:
    if text is None and fields.x_vector_only_mode is False:
        raise InvalidRequest("ref_text: it is required if x_vector_only_mode is false", param="ref_text")
