"""How a stage should answer one request."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta

MaxTokens = Annotated[int, Meta(ge=1, le=2**31)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopP = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Speed = Annotated[float, Meta(ge=0.25, le=4)]
_StopString = Annotated[str, Meta(min_length=1, max_length=256)]
Stop = _StopString | Annotated[tuple[_StopString, ...], Meta(max_length=16)]

# OpenAI's clients must name a voice, and know only these. Each means a stage's own default.
DEFAULT_VOICE_NAMES = (
    *("default", "alloy", "ash", "ballad", "cedar", "coral", "echo"),
    *("fable", "marin", "nova", "onyx", "sage", "shimmer", "verse"),
)


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A field left at None falls to the stage's `default_sampling_params`, and then to its engine."""

    max_tokens: MaxTokens | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    stop: Stop | None = None
    seed: Seed | None = None
    ignore_eos: bool | None = None
    voice: str | None = None
    speed: Speed | None = None
    language: str | None = None
    initial_prompt: str | None = None
    extra: dict[str, Any] | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def given(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def over(self, defaults: SamplingParams) -> SamplingParams:
        return self if defaults == NO_PARAMS else msgspec.structs.replace(defaults, **self.given())


NO_PARAMS = SamplingParams()
