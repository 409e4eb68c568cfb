"""The voices that a request may use: a stage's own, an uploaded one, or a recording sent with it."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from omni_head.head import Head
from omni_head.requests.decoders import OnProgress
from omni_head.scheduling.job import Job
from omni_head.store.voices import VoiceInfo, voice_key
from omni_pipeline import Audio, InvalidRequest, VoiceSample
from omni_pipeline.chunk import SAMPLE_BYTES
from omni_pipeline.config.spec import StageSpec
from omni_pipeline.config.versions import Version
from omni_pipeline.errors import Unavailable, brief, unknown
from omni_pipeline.route import voice_stage, voice_stages
from omni_pipeline.sampling import DEFAULT_VOICE_NAMES

MIN_SAMPLE_S, MAX_SAMPLE_S = 1, 30
MAX_FILE_BYTES = 10 << 20
MAX_NAME_CHARS = 128
MAX_TRANSCRIPT_CHARS = 2000
_PADDING_S = 0.2  # An encoder makes a file a little longer than its sound.
_SILENCE = 1e-4
_CANNOT_CLONE = "has no stage that can imitate a recorded voice"
_SIGNATURES = (
    *((b"RIFF", "wav"), (b"fLaC", "flac"), (b"OggS", "ogg"), (b"\x1aE\xdf\xa3", "webm"), (b"ftyp", "mp4")),
    *((b"FORM", "aiff"), (b"\xff\xf1", "aac"), (b"\xff\xf9", "aac"), (b"ID3", "mpeg"), (b"\xff", "mpeg")),
)


# Recordings


def decode_sample(
    file: bytes, text: str | None, sample_rate: int, param: str, on_progress: OnProgress
) -> VoiceSample:
    """Blocks. It stops as soon as the recording turns out to be too long."""
    from omni_pipeline.media import audio

    if len(file) > MAX_FILE_BYTES:
        raise InvalidRequest(f"{param}: the file is over {MAX_FILE_BYTES >> 20} MiB", param=param)
    decoded = 0

    def count(size: int) -> None:
        nonlocal decoded
        decoded += size
        _check_not_too_long(decoded / SAMPLE_BYTES / sample_rate, param)
        on_progress(size)

    return sample_of(audio.decode(file, sample_rate, param=param, on_progress=count), text, param)


def sample_of(sound: Audio, text: str | None, param: str) -> VoiceSample:
    check_recording(sound, param)
    return VoiceSample.of(sound, read_transcript(text))


def check_recording(sound: Audio, param: str) -> None:
    _check_not_too_long(sound.seconds, param)
    if sound.seconds < MIN_SAMPLE_S:
        problem = f"the recording is {sound.seconds:.2f} s long, and must be at least {MIN_SAMPLE_S} s"
        raise InvalidRequest(f"{param}: {problem}", param=param)
    if not abs(sound.samples).max() > _SILENCE:
        raise InvalidRequest(f"{param}: the recording is silent", param=param)


def read_transcript(text: str | None) -> str | None:
    """Drops the line breaks and the byte order mark that come with text from a file."""
    if len(text or "") > MAX_TRANSCRIPT_CHARS:
        raise InvalidRequest(f"ref_text: it is over {MAX_TRANSCRIPT_CHARS} characters", param="ref_text")
    return " ".join((text or "").removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}").split()) or None


def _check_not_too_long(seconds: float, param: str) -> None:
    if seconds > MAX_SAMPLE_S + _PADDING_S:
        raise InvalidRequest(f"{param}: the recording is over {MAX_SAMPLE_S} s long", param=param)


def mime_type(file: bytes) -> str:
    """By its content, since clients often declare none."""
    kinds = (kind for start, kind in _SIGNATURES if file.startswith(start, 4 * (kind == "mp4")))
    return f"audio/{kind}" if (kind := next(kinds, None)) else "application/octet-stream"


# Names


def own_voices(head: Head, versions: Sequence[Version]) -> list[str]:
    """Those that the stages have declared so far, and then their aliases."""
    welcomes = filter(None, (head.fleet.welcome(pool) for each in versions for pool in each.pools.values()))
    declared = [name for welcome in welcomes for name in welcome.voices]
    aliases = [name for each in versions for stage in each.pipeline.stages for name in stage.voice_aliases]
    return list(dict.fromkeys(declared + aliases))


def cloning_stage(head: Head, versions: Sequence[Version]) -> StageSpec:
    """The stage that uploads are for. Raises if there is none."""
    stages = [
        (s, head.fleet.welcome(each.pools[s.name])) for each in versions for s in voice_stages(each.pipeline)
    ]
    for stage, welcome in reversed(stages):
        if welcome and "voice_sample" in welcome.honours:
            return stage
    if name := next((stage.name for stage, welcome in stages if welcome is None), None):
        raise Unavailable(f'stage "{name}" has had no replica yet, so its own voices are not known')
    raise InvalidRequest(f'pipeline "{", ".join(each.name for each in versions)}" {_CANNOT_CLONE}')


def recording_stage(head: Head, version: Version, usual: StageSpec) -> StageSpec:
    """The stage that will imitate a recording which is sent for the `usual` speaker."""
    for stage in (usual, *reversed(voice_stages(version.pipeline))):
        if (welcome := head.fleet.welcome(version.pools[stage.name])) and "voice_sample" in welcome.honours:
            return stage
    return usual


def check_name(head: Head, given: str) -> str:
    """Returns the name for an upload, without its outer spaces."""
    name, problem = given.strip(), None
    if not (0 < len(name) <= MAX_NAME_CHARS and name.isprintable()):
        problem = f"it must have 1 to {MAX_NAME_CHARS} printable characters"
    elif "/" in name or not name.strip("."):
        problem = 'it is used in a URL, so it may not have a "/" or be only dots'
    elif voice_key(name) in map(voice_key, (*DEFAULT_VOICE_NAMES, *own_voices(head, head.pipelines.current))):
        problem = f'"{brief(name)}" is a built-in voice; choose another name'
    if problem:
        raise InvalidRequest(f"name: {problem}", param="name")
    return name


async def upload(
    head: Head,
    tenant: str,
    name: str,
    sample: VoiceSample,
    file: bytes = b"",
    consent: str = "",
    description: str | None = None,
) -> VoiceInfo:
    name, now = check_name(head, name), int(time.time())
    info = VoiceInfo(name, consent, now, len(file), mime_type(file), sample.text, description)
    await head.voices.add(tenant, info, sample)
    return info


async def uploaded_sample(
    head: Head, version: Version, tenant: str, stage: StageSpec, name: str | None
) -> VoiceSample | None:
    """Asks the store only about a name that could be an upload's."""
    if name is None or name in DEFAULT_VOICE_NAMES:
        return None
    if (welcome := head.fleet.welcome(version.pools[stage.name])) and (
        "voice_sample" not in welcome.honours or name.casefold() in map(str.casefold, welcome.voices)
    ):
        return None
    sample = await head.voices.sample(tenant, name)
    if sample is None and welcome and "voice" not in welcome.honours:  # The stage takes only uploads.
        uploaded = [each.name for each in await head.voices.all(tenant)]
        advice = f'stage "{stage.name}" has no voices of its own, and takes only uploaded ones'
        raise InvalidRequest(f"{unknown('voice', name, uploaded)}: {advice}", param="voice")
    return sample


async def with_uploaded_voice(head: Head, job: Job) -> Job:
    """Replaces an upload's name with its recording, which then reaches any replica with the request.

    A recording that came with the request is refused if no stage can use it.
    """
    welcomes = [
        head.fleet.welcome(job.version.pools[name])
        for name, params in job.params.items()
        if params.voice_sample
    ]
    if welcomes and all(each and "voice_sample" not in each.honours for each in welcomes):
        raise InvalidRequest(f'pipeline "{job.version.name}" {_CANNOT_CLONE}', param="voice_sample")
    stage = voice_stage(job.route)
    if stage is None or (asked := job.params.get(stage.name)) is None or asked.voice_sample:
        return job
    if (sample := await uploaded_sample(head, job.version, job.tenant, stage, asked.voice)) is None:
        _check_some_stage_has(head, job.version, stage, asked.voice)
        return job
    params = {
        name: replace(each, voice=None) if each.voice == asked.voice else each
        for name, each in job.params.items()
    }
    return replace(job, params=params | {stage.name: replace(asked, voice=None, voice_sample=sample)})


def _check_some_stage_has(head: Head, version: Version, chosen: StageSpec, name: str | None) -> None:
    """Where several stages speak, the chosen one's own error would leave out the others' voices."""
    if name is None or name in DEFAULT_VOICE_NAMES or len(voice_stages(version.pipeline)) < 2:
        return
    welcome, known = head.fleet.welcome(version.pools[chosen.name]), own_voices(head, [version])
    if welcome and welcome.voices and name.casefold() not in map(str.casefold, known):
        raise InvalidRequest(
            unknown("voice", name, dict.fromkeys((*known, *DEFAULT_VOICE_NAMES))), param="voice"
        )
