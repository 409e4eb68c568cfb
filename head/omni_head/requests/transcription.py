"""What a caller says about a recording, in an upload or in a call."""

from collections.abc import Sequence

from omni_pipeline import SamplingParams


def check_one_language(language: str | None, languages: Sequence[str]) -> None:
    """Raises ValueError, which msgspec reports with the place of the fields."""
    if language and any(each not in ("", language) for each in languages):
        raise ValueError("language and languages differ; give one")


def transcription_params(
    language: str | None, languages: Sequence[str], prompt: str | None, keywords: Sequence[str]
) -> SamplingParams:
    """The keywords follow the prompt, which is how Whisper learns their spelling."""
    hint = " ".join(filter(None, [prompt, ", ".join(keywords)]))
    named = next(filter(None, [language, *languages]), None)
    return SamplingParams(language=named, initial_prompt=hint or None)
