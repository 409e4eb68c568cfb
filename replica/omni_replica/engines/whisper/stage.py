"""The stage: it cuts each recording into windows, and decodes the windows of all requests in batches."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Annotated

import numpy as np
from msgspec import Meta

from omni_pipeline import Chunk, InvalidRequest, Progress
from omni_pipeline.media.voice_activity import SAMPLE_RATE, VoiceActivityDetector
from omni_replica import Request, Stage
from omni_replica.engines.whisper.languages import language_code
from omni_replica.engines.whisper.prefix import Prefix
from omni_replica.engines.whisper.sections import cut_section
from omni_replica.engines.whisper.transcription import Shared, Transcription
from omni_replica.engines.whisper.worker import Worker
from omni_replica.toolkit.weights import Dtype, load_model, load_processor, loaded_revision

_WINDOWS_PER_SECTION = 4


class Whisper(Stage):
    recovery = "continue"
    honours = ("language", "initial_prompt", "temperature", "timestamps", "word_timestamps", "translate")
    reads_audio_in_parts = True
    pausable = False

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        device: str = "auto",
        dtype: Dtype = "auto",
        max_batch_size: Annotated[int, Meta(ge=1)] = 8,
        max_batch_wait_ms: Annotated[float, Meta(ge=0)] = 5,
        half_weights: bool = True,
        padding_stride: Annotated[int, Meta(ge=1, le=50)] = 1,
    ) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        from omni_replica.engines.half_weights import halve_weights
        from omni_replica.engines.whisper.batches import transcribe
        from omni_replica.engines.whisper.decoder import Decoder

        self.model = load_model(WhisperForConditionalGeneration, model, device, dtype, revision=revision)
        if half_weights:
            halve_weights(self.model)
        self.revision = loaded_revision(model, revision)
        self._decoder = Decoder(self.model, load_processor(WhisperProcessor, model, revision))
        # A GPU gains little, and would encode each clip alone instead of in a batch.
        stride = padding_stride if self.model.device.type == "cpu" else 1
        self._shared = Shared(
            Worker(partial(transcribe, self._decoder, stride), max_batch_size, max_batch_wait_ms / 1e3),
            partial(cut_section, detector=VoiceActivityDetector()),
            self._decoder.has_timestamps,
            may_be_untimed=self._decoder.has_named_heads,
            may_be_sparse=stride > 1,
            sections_ahead=max(max_batch_size // _WINDOWS_PER_SECTION - 1, 1),
        )

    def warm_up(self) -> None:
        from omni_replica.engines.whisper.decoder import Row

        (silence,) = self._decoder.encode([np.zeros(SAMPLE_RATE, np.float32)], lambda: None)
        row = Row(silence, silence.likeliest_language, 0, 0)
        self._decoder.decode([row], Prefix(None, False, False), lambda: None)

    async def run(self, request: Request) -> AsyncGenerator[Chunk | Progress, None]:
        language = language_code(request.params.language, self._decoder.languages)
        if request.params.translate and not self._decoder.is_multilingual:
            raise InvalidRequest("this model knows only English, so it cannot translate", param="translate")
        async with aclosing(Transcription(request, language, self._shared).outputs()) as outputs:
            async for output in outputs:
                yield output

    def close(self) -> None:
        self._shared.worker.close()
