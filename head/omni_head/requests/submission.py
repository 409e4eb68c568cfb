"""Submits a caller's jobs to the head. HTTP, Python and batch requests all start here."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from omni_head.requests import voices
from omni_head.requests.reply import Reply
from omni_head.scheduling.job import Job, time_limit_s
from omni_pipeline import Audio, InvalidRequest, Message, Prompt
from omni_pipeline.errors import Aborted
from omni_pipeline.route import transcription_route
from omni_pipeline.sampling import NO_PARAMS

MAX_COPIED_BYTES = 128 << 20


async def start(
    reply: Reply, *jobs: Job, n: int = 1, as_companions: bool = False, wait_for_room: bool = False
) -> None:
    """Starts `n` choices of each job.

    With `as_companions`, they go to the same replicas, so that they share a cached prompt. If the head is
    full, this raises Overloaded, or with `wait_for_room` it waits.
    """
    reply.timeout_s = time_limit_s(jobs[0].version.pipeline, jobs[0].timeout_s)
    if reply.head.tenants.roster:
        await reply.check_limits(jobs[0])
    if jobs[0].prompt.messages and _has_earlier_audio(jobs[0]):
        jobs = tuple([await _with_audio_transcribed(reply, job, wait_for_room) for job in jobs])
    if jobs[0].names_a_voice:
        jobs = tuple([await voices.with_uploaded_voice(reply.head, job) for job in jobs])
    if n > 1:
        _check_copies(jobs, n)
    if n > 1 or len(jobs) > 1:
        choices = (_reseeded(job, choice) if n > 1 else job for job in jobs for choice in range(n))
        jobs = tuple(replace(job, index=index) for index, job in enumerate(choices))
    if wait_for_room:
        with suppress(Aborted):  # The jobs are still submitted, so that they end as any aborted job does.
            await reply.wait_for_room(jobs)
    reply.submit(jobs, as_companions=as_companions)


def _has_earlier_audio(job: Job) -> bool:
    """Whether an earlier turn has audio that the first stage cannot take, and that must be transcribed."""
    for message in job.prompt.messages:
        if message.attachments and any(each.audio for each in message.attachments):
            return not {"text", "audio"} <= set(job.route[0].stage.accepts)
    return False


async def _with_audio_transcribed(reply: Reply, job: Job, wait_for_room: bool) -> Job:
    """Returns the job with the audio of its earlier turns replaced by transcripts.

    The transcriptions run as jobs of the same reply, so its deadline and an abort apply to them too.
    """
    messages, route = list(job.prompt.messages), transcription_route(job.version.pipeline)
    sounds = {place: sound for place, message in enumerate(messages) if (sound := _sound_of(message))}
    turns = [
        replace(job, prompt=Prompt(audio=each), route=route, params={}, stream=False)
        for each in sounds.values()
    ]
    await start(reply, *turns, wait_for_room=wait_for_room)
    for place, output in zip(sounds, await reply.whole(), strict=True):
        text = f"{messages[place].content}\n{output['text'].text}".strip()
        pictures = tuple(each for each in messages[place].attachments if not each.audio)
        messages[place] = replace(messages[place], content=text, attachments=pictures)
    reply.release()
    return replace(job, prompt=replace(job.prompt, messages=tuple(messages)))


def _sound_of(message: Message) -> Audio | None:
    sounds = [each.audio for each in message.attachments if each.audio]
    return Audio.join(sounds) if sounds else None


def _check_copies(jobs: Sequence[Job], n: int) -> None:
    """Limits the total size of the copies of the prompt and parameters, since each choice sends its own."""
    params = len(msgspec.msgpack.encode(jobs[0].params))
    if (n - 1) * sum(job.prompt.size + params for job in jobs) > MAX_COPIED_BYTES:
        raise InvalidRequest(
            f"n: copying the prompt and parameters for {n} choices takes over {MAX_COPIED_BYTES >> 20} MiB",
            param="n",
        )


def _reseeded(job: Job, choice: int) -> Job:
    """Gives a choice its own seed.

    Each choice runs as a separate request, so `n` works with any engine, and each choice fails over alone.
    """
    params = dict(job.params)
    for step in job.route:
        own = params.get(step.stage.name, NO_PARAMS)
        if (seed := own.over(step.stage.default_sampling_params).seed) is not None:
            params[step.stage.name] = replace(own, seed=(seed + choice + 2**63) % 2**64 - 2**63)
    return replace(job, params=params)
