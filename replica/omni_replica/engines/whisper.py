"""Speech to text, with a Whisper model."""

from collections import defaultdict
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from omni_pipeline import Audio, InvalidRequest
from omni_pipeline.audio import resample
from omni_replica import Request, Stage
from omni_replica.engines.weights import Dtype, load_model, load_processor, loaded_revision

_SILENCE = 1e-3  # -60 dB. Whisper makes words up for a stretch with nothing in it.
_SLACK_S = 1  # Its timestamps are only about this exact.
_MAX_HINT_TOKENS = 223  # Half of the decoder's context, less the token that marks a hint.


class Whisper(Stage):
    recovery = "replay"
    honours = ("language", "initial_prompt", "temperature")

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
        self._transcribe([np.zeros(self._extractor.sampling_rate, np.float32)], None, None, max_new_tokens=2)

    def run_batch(self, requests: list[Request]) -> list[str | InvalidRequest]:
        results: list[str | InvalidRequest] = [""] * len(requests)
        groups: dict[tuple[bool, str | None, str | None], dict[int, np.ndarray]] = defaultdict(dict)
        for index, request in enumerate(requests):
            try:
                samples = resample(self._checked_audio(request), self._extractor.sampling_rate).samples
            except InvalidRequest as error:
                results[index] = error
                continue
            if not _is_silent(samples):
                is_long = len(samples) > self._extractor.n_samples
                groups[is_long, request.params.language, request.params.initial_prompt][index] = samples
        for (_, language, hint), clips in groups.items():
            for index, text in zip(
                clips, self._transcribe(list(clips.values()), language, hint), strict=True
            ):
                results[index] = text
        return results

    def _checked_audio(self, request: Request) -> Audio:
        if request.params.temperature:
            raise InvalidRequest("only a temperature of 0 is supported", param="temperature")
        language, known = request.params.language, self._languages or ["en"]
        if language is not None and language not in known:
            raise InvalidRequest(
                f'unknown language "{language}" (known: {", ".join(known)})', param="language"
            )
        return request.audio or Audio(b"", self._extractor.sampling_rate)

    def _transcribe(
        self, clips: list[np.ndarray], language: str | None, hint: str | None, **options: Any
    ) -> list[str]:
        """Either every clip fits Whisper's 30 s window, or none does."""
        is_long = len(clips[0]) > self._extractor.n_samples
        features = self._extractor(
            clips,
            sampling_rate=self._extractor.sampling_rate,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.model.device)
        if self._languages:
            options |= {"language": language, "task": "transcribe"}
        if hint:
            ids = self._processor.get_prompt_ids(hint.replace("<|", "< |"), return_tensors="pt")
            options["prompt_ids"] = ids[[0, *range(max(1, len(ids) - _MAX_HINT_TOKENS), len(ids))]].to(
                self.model.device
            )
        # With timestamps, each window starts where the last whole segment ended, so no word is cut in two.
        tokens = self.model.generate(
            features.input_features.to(self.model.dtype),
            attention_mask=features.attention_mask,
            return_timestamps=is_long,
            return_segments=is_long,
            **options,
        )
        if is_long:
            tokens = [
                self._spoken(segments, clip) for segments, clip in zip(tokens["segments"], clips, strict=True)
            ]
        return [text.strip() for text in self._processor.batch_decode(tokens, skip_special_tokens=True)]

    def _spoken(self, segments: list[dict[str, Any]], clip: np.ndarray) -> list[int]:
        def around(segment: dict[str, Any]) -> np.ndarray:
            rate = self._extractor.sampling_rate
            start, end = (segment["start"] - _SLACK_S) * rate, (segment["end"] + _SLACK_S) * rate
            return clip[max(0, int(start)) : int(end)]

        return [
            token
            for segment in segments
            if not _is_silent(around(segment))
            for token in segment["tokens"].tolist()
        ]


def _is_silent(samples: np.ndarray) -> bool:
    return not samples.size or bool(np.abs(samples).max() < _SILENCE)
