"""Sends an attempt its prompt and its input."""

from msgspec.structs import replace

from omni_head.fleet.membership import Membership
from omni_head.scheduling.attempt import Attempt
from omni_head.scheduling.request import Request, Run
from omni_head.scheduling.tenant_room import TenantWeights
from omni_pipeline import Audio, Chunk
from omni_pipeline.errors import OmniError, Unavailable
from omni_pipeline.media.spool import SpooledAudio
from omni_wire import messages as wire


class Feeder:
    def __init__(self, membership: Membership, weights: TenantWeights) -> None:
        self.awaited_sources: dict[Run, None] = {}
        """Runs whose lost payloads a reader is waiting for."""
        self._send, self._weights = membership.send, weights

    def submit(self, run: Run, attempt: Attempt, asked: tuple[str, ...], now: float) -> None:
        """`asked` names the parameters that the caller set for this stage."""
        request, step = run.request, run.step
        job, playback = request.job, request.playback and run.playback
        prompt = job.prompt
        # A replica would let one tenant's priority go ahead of another's work.
        priority, cache_salt = (0, job.tenant) if self._weights else (job.priority, None)
        if step.inputs:
            accepts = step.stage.accepts
            prompt = prompt.without_media(keep_images="image" in accepts, keep_videos="video" in accepts)
        spooled_samples = 0
        if isinstance(audio := prompt.audio, SpooledAudio):
            prompt, spooled_samples = replace(prompt, audio=Audio(b"", audio.sample_rate)), audio.length
        submit = wire.Submit(
            attempt.id,
            job.id,
            prompt,
            run.params,
            asked,
            request.seed if run.params.seed is None else run.params.seed,
            step.inputs,
            job.prompt.audio is not None,
            run.log.committed(),
            run.retries.strikes,
            run.retries.is_rerun,
            priority,
            job.trace_headers,
            run.hands_items_on,
            run.log.checkpoint,
            now - request.admitted_at,
            job.wants_items,
            playback.message(attempt.id, step.output == "audio", now) if playback else None,
            cache_salt,
            spooled_samples,
            step.output == "text" and step.stage.task is None,  # Built-in engines are spared the cost.
        )
        self._send(attempt.replica, submit)
        for source in step.inputs:
            self.feed(request, attempt, source, now)

    def feed(self, request: Request, attempt: Attempt, source: str, now: float) -> None:
        """Sends the attempt what it has not had yet of one of its inputs."""
        if attempt.is_reserving or (start := attempt.fed.get(source)) is None:
            return
        log = request.log_of(source)
        chunks, is_last = log.read(start), request.has_all_of(source)
        if start + len(chunks) < len(log.chunks):
            self.awaited_sources[request.runs[source]], is_last = None, False
        if chunks or is_last:
            self._send(attempt.replica, wire.Feed(attempt.id, source, chunks, is_last, start))
            attempt.note_input(source, len(chunks), is_last, now)
        if is_last:
            log.note_end_read()

    def feed_recording(self, request: Request, attempt: Attempt, start: int) -> OmniError | None:
        """Sends the part of a spooled recording that the attempt has asked for."""
        if isinstance(audio := request.job.prompt.audio, SpooledAudio) and 0 <= start < audio.length:
            try:
                part = Chunk(audio=audio.part(start, wire.RECORDING_PART))
            except (OSError, OmniError) as error:
                return Unavailable(f"the head cannot read the recording from its temporary file: {error}")
            self._send(attempt.replica, wire.Feed(attempt.id, wire.RECORDING, [part], False, start))
        return None

    def take_awaited_source(self) -> Run:
        return self.awaited_sources.popitem()[0]


def parameters_from_caller(run: Run) -> tuple[str, ...]:
    """The names of the parameters that the caller set for this stage."""
    given = run.request.job.params.get(run.name)
    return () if given is None else given.given_names()
