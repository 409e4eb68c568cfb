"""What a head's pipeline can do for a call."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from omni_head.calls.audio_formats import PCM
from omni_head.calls.channel import Json
from omni_head.calls.entry import Entry
from omni_head.calls.session import AudioInput, AudioSettings, Modalities, Session
from omni_head.control import orders
from omni_head.control.controller import carry_out
from omni_head.requests.job_builder import JobBuilder
from omni_pipeline import InvalidRequest
from omni_pipeline.config.spec import Modality, StageSpec
from omni_pipeline.errors import NotFound, OmniError, unknown
from omni_pipeline.route import Route

DEFAULT_CONTEXT_TOKENS = 8192
_DEFAULT_ANSWER_TOKENS = 1024
_ASK_EVERY_S = 60
_ANSWER_TIMEOUT_S = 5


class CallPipeline:
    def __init__(self, job_builder: JobBuilder) -> None:
        self.head = job_builder.head
        self._context_tokens: int | None = None
        self._asking: asyncio.Task[None] | None = None
        self._use(job_builder)

    def follow_rollouts(self) -> JobBuilder:
        """Moves on to the pipeline's current version, since a call may outlast the one that it began on."""
        versions = self.head.pipelines.versions(self._name)
        if versions and versions[0] is not self.job_builder.version:
            self._use(JobBuilder(self.head, versions[0]))
        return self.job_builder

    def _use(self, job_builder: JobBuilder) -> None:
        self.job_builder, self.spec = job_builder, job_builder.pipeline
        self._name, stages = self.spec.name, self.spec.stages
        self._accepted = {modality for stage in stages for modality in stage.accepts}
        self._outputs = {stage.final_output_type for stage in stages}
        self._writer = next((each for each in reversed(stages) if each.final_output_type == "text"), None)
        self.transcription_route = _if_any(job_builder.transcription_route)
        self.needs_only_words = self._starts_with_a_transcriber()
        """Whether an answer needs only the user's words. If not, the pipeline is given their audio."""
        self._asked_at = -float("inf")

    def _starts_with_a_transcriber(self) -> bool:
        spoken, typed = self._whole_route("audio"), self._whole_route("text")
        if not (self.transcription_route and spoken and typed):
            return False
        transcriber = self.transcription_route[0].stage.name
        typed_stages = {step.stage.name for step in typed}
        return transcriber not in typed_stages and all(
            step.stage.name in (transcriber, *typed_stages) for step in spoken
        )

    def _whole_route(self, given: Modality) -> Route | None:
        return _if_any(lambda: self.job_builder.route_through(given, self.job_builder.final_outputs(given)))

    # Sessions

    def session_with(self, changes: Sequence[Json], pcm_only: bool) -> Session:
        session = self._new_session()
        for each in filter(None, changes):
            session = self.updated(session, each, "session", pcm_only)
        return session

    def _new_session(self) -> Session:
        audio = (
            AudioSettings() if "audio" in self._accepted else AudioSettings(AudioInput(turn_detection=None))
        )
        outputs: Modalities = ("audio",) if "audio" in self._outputs else ("text",)
        return Session(model=self._name, output_modalities=outputs, audio=audio)

    def updated(self, session: Session, changes: Json, within: str, pcm_only: bool) -> Session:
        """Like `Session.updated`, but also raises if the pipeline cannot do what the changes ask."""
        session = session.updated(changes, within)
        self._check_model(session.model)
        if session.type == "transcription":
            self.job_builder.transcription_route()
        elif (wanted := "audio" if session.speaks else "text") not in self._outputs:
            param = f"{within}.output_modalities"
            raise InvalidRequest(
                f'{param}: pipeline "{self._name}" does not answer with {wanted}', param=param
            )
        if pcm_only:
            audio = session.audio
            audio = AudioSettings(replace(audio.input, format=PCM), replace(audio.output, format=PCM))
            session = replace(session, audio=audio)
        return session

    def _check_model(self, model: str) -> None:
        """A call may change to one of its pipeline's adapters, but not to another pipeline."""
        names = [self._name, *self.job_builder.known_loras()]
        named = self.head.pipelines.named(model)
        matches = any(each.name == self._name for each in self.head.pipelines.matching(model))
        if not (self.job_builder.lora_named(model) or (named.name == self._name if named else matches)):
            raise NotFound(f"{unknown('model', model, names)}; a call stays with its pipeline", param="model")

    def check_accepts(self, modality: Modality, param: str) -> None:
        if modality not in self._accepted:
            raise InvalidRequest(f'pipeline "{self._name}" has no stage that accepts {modality}', param=param)

    def check_entry(self, entry: Entry, param: str) -> None:
        if entry.clip:
            self.check_accepts("audio", param)
        if entry.images:
            self.check_accepts("image", param)

    def outputs_for(self, session: Session) -> tuple[Modality, ...]:
        """Speech comes with the text, which holds any function calls, and may be its only transcript."""
        if not session.speaks:
            return ("text",)
        return ("text", "audio") if self._writer else ("audio",)

    # The model's context

    def prompt_room(self, session: Session) -> int:
        """How many tokens a prompt may have, so that the answer still fits in the context."""
        self.refresh_context()
        context = self.spec.call_context_tokens or self._context_tokens or DEFAULT_CONTEXT_TOKENS
        usual = (self._writer and self._writer.default_sampling_params.max_tokens) or _DEFAULT_ANSWER_TOKENS
        return context - min(
            usual if session.max_output_tokens == "inf" else session.max_output_tokens, context // 2
        )

    def refresh_context(self) -> None:
        """Asks the writing stage for its context length, in the background and at most once a minute."""
        is_due = self.head.now() - self._asked_at > _ASK_EVERY_S
        if is_due and self._writer and self.head.fleet.up(self.spec.pool_name(self._writer)):
            self._asked_at, self._asking = self.head.now(), asyncio.create_task(self._ask(self._writer))

    async def _ask(self, stage: StageSpec) -> None:
        with suppress(OmniError):
            results = await carry_out(
                self.head, orders.Describe(stages=(self.spec.pool_name(stage),), timeout_s=_ANSWER_TIMEOUT_S)
            )
            lengths = [each.value.get("max_model_len") for each in results if isinstance(each.value, dict)]
            self._context_tokens = min(
                (n for n in lengths if isinstance(n, int)), default=self._context_tokens
            )

    def close(self) -> None:
        if self._asking:
            self._asking.cancel()


def _if_any(find_route: Callable[[], Route]) -> Route | None:
    try:
        return find_route()
    except InvalidRequest:
        return None
