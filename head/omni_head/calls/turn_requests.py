"""Makes the requests of a call's turns. They take the same path as any other request."""

from collections.abc import Sequence

from msgspec.structs import replace

from omni_head.calls.audio_formats import Clip
from omni_head.calls.call_pipeline import CallPipeline
from omni_head.calls.entry import Entry
from omni_head.calls.prompts import build_prompt
from omni_head.calls.session import Session, Transcription
from omni_head.requests import submission
from omni_head.requests.decoders import OnProgress, decode
from omni_head.requests.job_builder import JobBuilder, StageParams, params_for, with_speech_params
from omni_head.requests.reply import Reply
from omni_head.scheduling.job import Job
from omni_pipeline import Audio, Prompt
from omni_pipeline.route import Route

_SHORT_CLIP_S = 30


class TurnRequests:
    def __init__(self, pipeline: CallPipeline, session_id: str, tenant: str) -> None:
        self._tenant = tenant
        self.pipeline, self._session_id = pipeline, session_id

    async def transcribe(
        self, clip: Clip, request_id: str, session: Session, priority: int = 0, *, is_partial: bool = False
    ) -> str:
        """Partial transcripts hear the same audio again and again, so only the turn's last is billed."""
        builder = self.pipeline.follow_rollouts()
        route, asked = builder.transcription_route(), session.audio.input.transcription
        params = params_for(route, "text", (asked or Transcription()).params())
        with Reply(self.pipeline.head).for_tenant(self._tenant) as reply:
            if is_partial:
                reply.make_free()
            prompt = Prompt(audio=await _decoded(reply, clip, route[0].stage.input_sample_rate, session))
            await submission.start(
                reply, replace(self._job(builder, request_id, prompt, route, params), priority=priority)
            )
            return (await reply.whole())[0]["text"].text.strip()

    async def answer_job(self, request_id: str, entries: Sequence[Entry], session: Session) -> Job:
        """The job that answers the entries. Those that it gives as text must have their transcripts."""
        builder, sounds = self.pipeline.follow_rollouts(), {}
        if clips := self._clips_for_the_model(entries):
            with Reply(self.pipeline.head).for_tenant(self._tenant) as reply:
                for entry, clip in clips.items():
                    sounds[entry] = await _decoded(reply, clip, builder.sample_rate(), session)
        prompt = build_prompt(session.instructions, entries, sounds)
        route = builder.route_for(prompt, self.pipeline.outputs_for(session))
        params = params_for(route, "text", session.text_params())
        if session.speaks:
            params = with_speech_params(route, params, session.speech_params())
        job = replace(self._job(builder, request_id, prompt, route, params), stream=True)
        return builder.for_model(job, session.model)

    def _clips_for_the_model(self, entries: Sequence[Entry]) -> dict[Entry, Clip]:
        """A pipeline that needs audio gets the last turn's. If it can, it also gets any untranscribed."""
        if self.pipeline.needs_only_words:
            return {}
        takes_earlier_audio = any(
            {"text", "audio"} <= set(each.accepts) for each in self.pipeline.spec.stages
        )
        return {
            entry: entry.clip
            for entry in entries
            if entry.clip and (entry is entries[-1] or (takes_earlier_audio and entry.transcript is None))
        }

    def _job(
        self, builder: JobBuilder, request_id: str, prompt: Prompt, route: Route, params: StageParams
    ) -> Job:
        job = builder.job(request_id, prompt, route, params, session_id=self._session_id, wants_items=False)
        return replace(job, is_of_a_call=True, tenant=self._tenant)


async def _decoded(reply: Reply, clip: Clip, sample_rate: int, session: Session) -> Audio:
    def work(on_progress: OnProgress) -> Audio:
        on_progress(int(clip.seconds * sample_rate) * 4, is_slow=clip.seconds > _SHORT_CLIP_S)
        return clip.to_audio(sample_rate, denoise=session.audio.input.noise_reduction is not None)

    return await decode(reply, work)
