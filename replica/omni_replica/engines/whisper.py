"""Speech to text, with a Whisper model."""

import re
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from omni_pipeline import Audio, Chunk, InvalidRequest, SamplingParams, Segment
from omni_pipeline.audio import resample
from omni_pipeline.errors import Aborted, brief
from omni_replica import Request, Stage
from omni_replica.engines.weights import Dtype, load_model, load_processor, loaded_revision
from omni_replica.engines.whisper_scores import Found, score_segments

# Whisper makes words up for a stretch with nothing in it.
_SILENCE = 3e-4  # -70 dB
_FAINT = 0.03  # -30 dB
_PAUSE = 0.03  # Of a segment's loudest step.
_STEP_S = 0.1
_SLACK_S = 1  # Its timestamps are only about this exact.
_MAX_HINT_TOKENS = 223  # Half of the decoder's context, less the token that marks a hint.


class _Manner(NamedTuple):
    """What clips must have in common to share a call."""

    is_long: bool
    """It does not fit Whisper's 30 s window."""
    is_timed: bool
    language: str | None
    hint: str | None


class Whisper(Stage):
    recovery = "replay"
    honours = ("language", "initial_prompt", "temperature", "timestamps")

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        device: str = "auto",
        dtype: Dtype = "auto",
        max_batch_size: Annotated[int, Meta(ge=1)] = 8,
        max_batch_wait_ms: Annotated[float, Meta(ge=0)] = 5,
    ) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self.max_batch_size, self.max_batch_wait_ms = max_batch_size, max_batch_wait_ms
        self.model = load_model(WhisperForConditionalGeneration, model, device, dtype, revision=revision)
        self.revision = loaded_revision(model, revision)
        self._processor = load_processor(WhisperProcessor, model, revision)
        self._extractor = self._processor.feature_extractor
        self._languages = [
            token.strip("<|>") for token in getattr(self.model.generation_config, "lang_to_id", ())
        ]

    def warm_up(self) -> None:
        silence = np.zeros(self._extractor.sampling_rate, np.float32)
        self._transcribe([silence], _Manner(False, False, None, None), max_new_tokens=2)

    def run_batch(self, requests: list[Request]) -> list[Chunk | InvalidRequest]:
        results: list[Chunk | InvalidRequest] = [Chunk()] * len(requests)
        groups: dict[_Manner, dict[int, np.ndarray]] = defaultdict(dict)
        rate = self._extractor.sampling_rate
        for index, request in enumerate(requests):
            params = request.params
            try:
                language = self._checked_language(params)
            except InvalidRequest as error:
                results[index] = error
                continue
            samples = resample(request.audio or Audio(b"", rate), rate).samples
            if not _is_silent(samples, rate):
                is_long = len(samples) > self._extractor.n_samples
                groups[_Manner(is_long, bool(params.timestamps), language, params.initial_prompt)][index] = (
                    samples
                )
        for manner, clips in groups.items():
            before_each_window = partial(_stop_if_unwanted, [requests[index] for index in clips])
            with suppress(Aborted):
                chunks = self._transcribe(list(clips.values()), manner, monitor_progress=before_each_window)
                for index, chunk in zip(clips, chunks, strict=True):
                    results[index] = chunk
        return results

    def _checked_language(self, params: SamplingParams) -> str | None:
        if params.temperature:
            raise InvalidRequest("only a temperature of 0 is supported", param="temperature")
        if params.language is None:
            return None
        language = re.split("[-_]", params.language.strip().lower(), maxsplit=1)[0]  # A browser says "en-US".
        if language not in (known := self._languages or ["en"]):
            raise InvalidRequest(
                f'unknown language "{brief(params.language)}" (known: {", ".join(known)})', param="language"
            )
        return language

    def _transcribe(self, clips: list[np.ndarray], manner: _Manner, **options: Any) -> list[Chunk]:
        features = self._extractor(
            clips,
            sampling_rate=self._extractor.sampling_rate,
            truncation=False,
            padding="longest" if manner.is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.model.device)
        if self._languages:
            options |= {"language": manner.language, "task": "transcribe"}
        if manner.hint:
            ids = self._processor.get_prompt_ids(manner.hint.replace("<|", "< |"), return_tensors="pt")
            options["prompt_ids"] = ids[[0, *range(max(1, len(ids) - _MAX_HINT_TOKENS), len(ids))]].to(
                self.model.device
            )
        # With timestamps, each window starts where the last whole segment ended, so no word is cut in two.
        in_segments = manner.is_long or manner.is_timed
        spectra = features.input_features.to(self.model.dtype)
        output = self.model.generate(
            spectra,
            attention_mask=features.attention_mask,
            return_timestamps=in_segments,
            return_segments=in_segments,
            **options,
        )
        if not in_segments:
            return [Chunk(self._text(tokens.tolist()).strip()) for tokens in output]
        return [self._spoken(*each, manner) for each in zip(output["segments"], clips, spectra, strict=True)]

    def _spoken(self, found: list[Found], clip: np.ndarray, spectrum: Any, manner: _Manner) -> Chunk:
        rate = self._extractor.sampling_rate

        def is_heard(start: float, end: float) -> bool:
            around = clip[max(0, int((start - _SLACK_S) * rate)) : int((end + _SLACK_S) * rate)]
            return start * rate < len(clip) and not _is_silent(around, rate)

        found = [each for each in found if len(each["tokens"])]
        heard = [is_heard(float(each["start"]), float(each["end"])) for each in found]
        text = self._text([token for each in compress(found, heard) for token in each["tokens"].tolist()])
        if not manner.is_timed:
            return Chunk(text.strip())
        scored = score_segments(self.model, spectrum, found, manner.language)
        segments = [
            _trimmed(replace(each, text=said), clip, rate)
            for each in compress(scored, heard)
            if (said := self._text(list(each.token_ids))).strip()
        ]
        return Chunk(text.strip(), segments=tuple(segments))

    def _text(self, tokens: list[int]) -> str:
        text: str = self._processor.decode(tokens, skip_special_tokens=True)
        return text


def _stop_if_unwanted(requests: list[Request], _progress: object) -> None:
    if all(request.aborted for request in requests):
        raise Aborted("nobody waits for these transcripts")


def _trimmed(segment: Segment, clip: np.ndarray, rate: int) -> Segment:
    """Whisper counts a pause as part of the words after it, so their subtitle would come too soon."""
    start, end = segment.start, max(segment.start, min(segment.end, len(clip) / rate))
    levels = _levels(clip[int(start * rate) : int(end * rate)], rate)
    if levels.size:
        start += int(np.argmax(levels >= levels.max() * _PAUSE)) * _STEP_S
    return replace(segment, start=round(start, 3), end=round(end, 3))


def _is_silent(samples: np.ndarray, rate: int) -> bool:
    """Nothing, or a microphone's hiss and hum: faint, and unlike speech as loud at one time as at another."""
    levels = _levels(samples, rate)
    loudest = levels.max(initial=0)
    return bool(loudest < _SILENCE or loudest < min(_FAINT, 2 * np.quantile(levels, 0.1)))


def _levels(samples: np.ndarray, rate: int) -> np.ndarray:
    step = round(rate * _STEP_S)
    return np.asarray(samples[: len(samples) // step * step].reshape(-1, step).std(axis=1))
