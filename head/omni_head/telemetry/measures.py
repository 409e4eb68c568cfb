"""The measures of which a head keeps distributions, with their names, units and buckets."""

from typing import Literal, NamedTuple

from omni_head.scheduling.playback import PLAYER_BUFFER_S

Unit = Literal["seconds", "bytes", "number"]

SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SHORT_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 1, 3, 10)
_STALL_SECONDS = (PLAYER_BUFFER_S, 0.25, 1, 5, 30)
_TOKENS = tuple(4**power for power in range(10))
_AUDIO_SECONDS = (1, 2, 5, 10, 20, 30, 60, 300, 1800)
_FACTORS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 5)
_PIXELS = tuple(2**power for power in range(16, 25))
_BYTES = tuple(4**power for power in range(4, 16))


class Measure(NamedTuple):
    field: str
    metric: str
    label: str
    unit: Unit
    bounds: tuple[float, ...]


OF_A_STAGE = (
    Measure("queue_s", "stage_queue_seconds", "queued", "seconds", SECONDS),
    Measure("replica_queue_s", "stage_replica_queue_seconds", "queued in the replica", "seconds", SECONDS),
    Measure("attempts", "stage_attempts", "attempts", "number", (1, 2, 3, 5, 10)),
    Measure("first_output_s", "stage_first_output_seconds", "first output", "seconds", SECONDS),
    Measure("run_s", "stage_run_seconds", "run", "seconds", SECONDS),
    Measure("prompt_tokens", "stage_prompt_tokens", "tokens in", "number", _TOKENS),
    Measure("completion_tokens", "stage_completion_tokens", "tokens out", "number", _TOKENS),
    Measure("token_s", "stage_token_seconds", "per token", "seconds", _SHORT_SECONDS),
    Measure("chunk_gap_s", "stage_chunk_gap_seconds", "between chunks", "seconds", _SHORT_SECONDS),
    Measure("longest_gap_s", "stage_longest_gap_seconds", "longest pause", "seconds", _SHORT_SECONDS),
    Measure("audio_in_s", "stage_audio_in_seconds", "audio in", "seconds", _AUDIO_SECONDS),
    Measure("audio_out_s", "stage_audio_out_seconds", "audio out", "seconds", _AUDIO_SECONDS),
    Measure("real_time_factor", "stage_real_time_factor", "real-time factor", "number", _FACTORS),
    Measure("pixels", "stage_pixels", "pixels", "number", _PIXELS),
    Measure("step_s", "stage_step_seconds", "per step", "seconds", _SHORT_SECONDS),
)
OF_A_HANDOFF = (
    Measure("bytes", "handoff_bytes", "size", "bytes", _BYTES),
    Measure("seconds", "handoff_seconds", "time", "seconds", _SHORT_SECONDS),
)
STALL = Measure("stalled_s", "playback_stall_seconds", "stalled", "seconds", _STALL_SECONDS)
OF_A_LISTENER = (
    Measure("first_audio_s", "playback_first_audio_seconds", "first audio", "seconds", SECONDS),
    Measure("held_s", "playback_held_seconds", "held back", "seconds", SECONDS),
    STALL,
    Measure("least_lead_s", "playback_least_lead_seconds", "least lead", "seconds", SECONDS),
)
OF_A_REQUEST = Measure("seconds", "request_seconds", "whole request", "seconds", SECONDS)
OF_A_VERSION = (
    Measure("seconds", "version_request_seconds", "whole request", "seconds", SECONDS),
    Measure("first_output_s", "version_first_output_seconds", "first output", "seconds", SECONDS),
)


def written(value: float, unit: Unit) -> str:
    """Formats a value with its unit, for a person to read."""
    if unit == "seconds":
        if value >= 1:
            return f"{value:,.2f} s"
        return f"{value * 1e3:.0f} ms" if value >= 0.01 else f"{round(value * 1e3, 2):g} ms"
    if unit == "bytes":
        power = min((max(int(value), 1).bit_length() - 1) // 10, 3)
        return f"{value / 1024**power:,.1f} {'KMG'[power - 1]}iB" if power else f"{value:.0f} B"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
