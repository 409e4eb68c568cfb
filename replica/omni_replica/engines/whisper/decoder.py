"""Runs the Whisper model on a batch of windows.

transformers has a temperature fallback too. It draws from one random generator for the whole batch, keeps
the whole vocabulary's scores for every token, and does not say which temperature it ended with. So
`generate` makes one pass at a time here, and a logits processor chooses the tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import LogitsProcessor, LogitsProcessorList
from transformers.modeling_outputs import BaseModelOutput

from omni_pipeline import SamplingParams
from omni_pipeline.media.voice_activity import SAMPLE_RATE
from omni_replica.engines.whisper import alignment_heads, sparse_padding
from omni_replica.engines.whisper.fallback import Draft, Ending, tokens_before_loop
from omni_replica.engines.whisper.prefix import Prefix
from omni_replica.toolkit.sampler import Draw, sample_tokens

_MAX_HINT_TOKENS = 223  # Half of the decoder's context, less the token that marks a hint.


class Encoded(NamedTuple):
    """One window, after the encoder."""

    states: torch.Tensor
    bias: torch.Tensor | None
    """What attention adds to its score for each state, if the padding is sparse."""
    seconds: float
    likeliest_language: str
    no_speech_prob: float


class Row(NamedTuple):
    """One window to decode. Its text depends only on these, and not on the rest of the batch."""

    window: Encoded
    language: str
    temperature: float
    seed: int


class Decoder:
    def __init__(self, model: Any, processor: Any) -> None:
        self._model, self._processor = model, processor
        self._language_tokens: dict[str, int] = {
            name.strip("<|>"): token
            for name, token in getattr(model.generation_config, "lang_to_id", {}).items()
        }
        self.languages = list(self._language_tokens) or ["en"]
        self.is_multilingual = bool(self._language_tokens)
        self.has_timestamps = hasattr(model.generation_config, "no_timestamps_token_id")
        self.end_of_text: int = processor.tokenizer.eos_token_id
        """Every text token has a lower id than this."""
        no_timestamps: int = processor.tokenizer.convert_tokens_to_ids("<|notimestamps|>")
        self._no_speech, self.first_timestamp = no_timestamps - 1, no_timestamps + 1
        named = alignment_heads.named_heads(model)
        self._heads, self.has_named_heads = named or alignment_heads.later_heads(model), bool(named)

    def encode(
        self, clips: Sequence[NDArray[np.float32]], between_steps: Callable[[], None], padding_stride: int = 1
    ) -> list[Encoded]:
        # A CPU gains nothing from a batch of whole windows, and could not be interrupted during it.
        size = 1 if self._model.device.type == "cpu" and padding_stride == 1 else len(clips)
        encoded = []
        for start in range(0, len(clips), size):
            between_steps()
            encoded += self._encode(clips[start : start + size], padding_stride)
        return encoded

    @torch.inference_mode()
    def _encode(self, clips: Sequence[NDArray[np.float32]], padding_stride: int) -> list[Encoded]:
        model = self._model
        states, biases = zip(*self._run_encoder(clips, padding_stride), strict=True)
        # After the start token comes the language, or the token that means "no speech".
        start = torch.full((len(clips), 1), model.config.decoder_start_token_id, device=model.device)
        with sparse_padding.attending_to(model.get_decoder(), states, biases) as batch:
            logits = model(encoder_outputs=(batch,), decoder_input_ids=start, use_cache=False).logits[:, 0]
        return [
            Encoded(
                each,
                bias,
                len(clip) / SAMPLE_RATE,
                self._likeliest_language(row),
                float(row[self._no_speech]),
            )
            for clip, each, bias, row in zip(
                clips, states, biases, logits.float().softmax(-1).cpu(), strict=True
            )
        ]

    @torch.inference_mode()
    def decode(self, rows: Sequence[Row], prefix: Prefix, between_steps: Callable[[], None]) -> list[Draft]:
        between_steps()
        hint, timestamps, translate = prefix
        options: dict[str, Any] = {}
        if self._language_tokens:
            options |= {"language": [row.language for row in rows], "task": _task(translate)}
        if hint:
            ids = self._processor.get_prompt_ids(hint.replace("<|", "< |"), return_tensors="pt")
            options["prompt_ids"] = torch.cat([ids[:1], ids[1:][-_MAX_HINT_TOKENS:]]).to(self._model.device)
        writers = [_DraftWriter(row, self) for row in rows]
        states, biases = [row.window.states for row in rows], [row.window.bias for row in rows]
        batch: Any
        with sparse_padding.attending_to(self._model.get_decoder(), states, biases) as batch:
            self._model.generate(
                encoder_outputs=BaseModelOutput(batch),
                logits_processor=LogitsProcessorList([_TokenChooser(writers, between_steps)]),
                return_timestamps=timestamps,
                force_unique_generate_call=True,
                num_beams=1,
                **options,
            )
        return [writer.draft() for writer in writers]

    @torch.inference_mode()
    def attention(
        self, row: Row, translate: bool, tokens: Sequence[int], positions: int
    ) -> NDArray[np.float32]:
        """Where the decoder listens as it writes each of these text tokens, and then the end of the text.

        The weights are by head, token and position, over the first `positions` of the window.
        """
        model, opening = self._model, [self._model.config.decoder_start_token_id]
        if self.is_multilingual:
            task = self._processor.tokenizer.convert_tokens_to_ids(f"<|{_task(translate)}|>")
            opening += [self._language_tokens[row.language], task]
        ids = torch.tensor([[*opening, self.first_timestamp - 1, *tokens]], device=model.device)
        weights = alignment_heads.weights(model.get_decoder(), self._heads, ids, row.window.states, positions)
        return weights[:, len(opening) :].cpu().numpy()

    def text(self, tokens: Sequence[int]) -> str:
        text: str = self._processor.decode([token for token in tokens if token < self.end_of_text])
        return text

    def _run_encoder(
        self, clips: Sequence[NDArray[np.float32]], padding_stride: int
    ) -> Sequence[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each clip's states and bias."""
        model, encoder = self._model, self._model.get_encoder()
        extracted = self._processor.feature_extractor(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        features = extracted.input_features.to(model.device, model.dtype)
        if padding_stride == 1:
            return [(states, None) for states in encoder(features).last_hidden_state]
        return [
            sparse_padding.encode(encoder, each, len(clip) / SAMPLE_RATE, padding_stride)
            for clip, each in zip(clips, features, strict=True)
        ]

    def _likeliest_language(self, probabilities: torch.Tensor) -> str:
        if not self._language_tokens:
            return "en"
        return self.languages[int(probabilities[list(self._language_tokens.values())].argmax())]


def _task(translate: bool) -> str:
    return "translate" if translate else "transcribe"


class _DraftWriter:
    """Collects one row's tokens, and ends the row if they loop."""

    def __init__(self, row: Row, decoder: Decoder) -> None:
        self._row, self._decoder = row, decoder
        self._params = SamplingParams(temperature=row.temperature)
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._ending: Ending | None = None

    def next_draw(self) -> Draw:
        return Draw(self._params, self._row.seed, len(self._tokens))

    def add(self, token: int, logprob: float) -> int:
        """Records a token, and returns the one that `generate` should continue with."""
        end_of_text = self._decoder.end_of_text
        if self._ending is None:
            self._logprobs.append(logprob)
            if token == end_of_text:
                self._ending = "finished"
            else:
                self._tokens.append(token)
                self._stop_if_looping()
        return token if self._ending is None else end_of_text

    def draft(self) -> Draft:
        text, ending = self._decoder.text(self._tokens), self._ending or "full"
        return Draft(tuple(self._tokens), tuple(self._logprobs), text, self._row.temperature, ending)

    def _stop_if_looping(self) -> None:
        places = [place for place, token in enumerate(self._tokens) if token < self._decoder.end_of_text]
        text_tokens = [self._tokens[place] for place in places]
        kept = tokens_before_loop(text_tokens, self._row.window.seconds, self._decoder.text)
        if kept < len(places):
            del self._tokens[places[kept] :], self._logprobs[places[kept] :]
            self._ending = "loop"


class _TokenChooser(LogitsProcessor):
    """Runs after Whisper's own processors, and leaves `generate` one possible token in each row."""

    def __init__(self, writers: Sequence[_DraftWriter], between_steps: Callable[[], None]) -> None:
        self._writers, self._between_steps = writers, between_steps

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        self._between_steps()
        tokens = sample_tokens(scores, [writer.next_draw() for writer in self._writers])
        logprobs = scores.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        chosen = [
            [writer.add(token, logprob)]
            for writer, token, logprob in zip(self._writers, tokens.tolist(), logprobs.tolist(), strict=True)
        ]
        return torch.full_like(scores, -torch.inf).scatter_(1, torch.tensor(chosen, device=scores.device), 0)
