"""How sure Whisper is of each segment that it wrote, and which language it heard.

`generate` can keep its scores, but only as the whole vocabulary's for every token of the recording,
which for half an hour is over a gigabyte. So each window is run once more, with its tokens given.
"""

from collections.abc import Iterator
from typing import Any

from omni_pipeline import Segment

Found = dict[str, Any]
"""A segment, as `generate` gives it."""
_TIMESTAMP_S = 0.02
_FRAMES_PER_S = 100


def score_segments(model: Any, spectrum: Any, found: list[Found], language: str | None) -> list[Segment]:
    """One for each of `found`, with no text yet."""
    import torch
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    config, width = model.generation_config, 2 * model.config.max_source_positions
    languages = getattr(config, "lang_to_id", None) or {}
    no_speech, first_timestamp = config.no_timestamps_token_id - 1, config.no_timestamps_token_id + 1
    segments = []
    for window in _windows(found):
        tokens = [token for each in window for token in each["tokens"].tolist()]
        lead_s = max(0, tokens[0] - first_timestamp) * _TIMESTAMP_S
        # A window's only segment, if it is open-ended, is said to start with the window.
        is_timed = len(window) > 1 or min(tokens[-2:]) >= first_timestamp
        offset_s = float(window[0]["start"]) - (lead_s if is_timed else 0)
        frames = spectrum[:, max(0, round(offset_s * _FRAMES_PER_S)) :][:, :width]
        with torch.inference_mode():
            heard = model.get_encoder()(torch.nn.functional.pad(frames, (0, width - frames.shape[1]))[None])
            opening = [config.decoder_start_token_id]
            if languages:
                if language is None:
                    first = _logprobs(model, heard, opening)[0].tolist()
                    language = max((first[token], name) for name, token in languages.items())[1].strip("<|>")
                opening += [languages[f"<|{language}|>"], config.task_to_id["transcribe"]]
            logprobs = _logprobs(model, heard, (opening + tokens)[: model.config.max_target_positions])
            own = [
                float(row[token]) for row, token in zip(logprobs[len(opening) - 1 :], tokens, strict=False)
            ]
        at = 0
        for each in window:
            ids = tuple(each["tokens"].tolist())
            scores, at = own[at : at + len(ids)], at + len(ids)
            segments.append(
                Segment(
                    max(float(each["start"]), offset_s + lead_s),
                    float(each["end"]),
                    "",
                    ids,
                    LANGUAGES.get(language or "en", language),
                    avg_logprob=round(sum(scores) / max(len(scores), 1), 3),
                    no_speech_prob=round(float(logprobs[0, no_speech].exp()), 3),
                )
            )
    return segments


def _windows(found: list[Found]) -> Iterator[list[Found]]:
    """`idxs` is where a segment's tokens are among those of its window."""
    window: list[Found] = []
    for each in found:
        if window and each["idxs"][0] != window[-1]["idxs"][1]:
            yield window
            window = []
        window.append(each)
    if window:
        yield window


def _logprobs(model: Any, heard: Any, tokens: list[int]) -> Any:
    import torch

    given = torch.tensor([tokens], device=model.device)
    return (
        model(encoder_outputs=heard, decoder_input_ids=given, use_cache=False)
        .logits[0]
        .float()
        .log_softmax(-1)
    )
