"""A transcript in each of OpenAI's formats."""

import html
import zlib
from collections.abc import Sequence

from aiohttp import web

from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.envelope import Json
from omni_pipeline import Chunk, SamplingParams, Segment, Word

TIMED = ("verbose_json", "srt", "vtt")


def response(
    transcript: Chunk, seconds: float, params: SamplingParams, format: str, extras: Json
) -> web.StreamResponse:
    """Formats a transcript. If the stage gave no timestamps, one segment spans the whole audio."""
    segments = transcript.segments or (
        [Segment(0, round(seconds, 3), transcript.text)] if transcript.text.strip() else []
    )
    if format == "text":
        return web.Response(text=f"{transcript.text}\n")
    if params.word_timestamps and transcript.words and format in ("srt", "vtt"):
        segments = [Segment(word.start, word.end, word.text) for word in transcript.words]
    if format == "srt":
        return web.Response(text=_srt(segments))
    if format == "vtt":
        return web.Response(text=_vtt(segments), content_type="text/vtt")
    content: Json = {"text": transcript.text, "usage": {"type": "duration", "seconds": round(seconds, 2)}}
    if format == "verbose_json":
        language = (segments and segments[0].language) or params.language or "unknown"
        content |= {
            "task": "translate" if params.translate else "transcribe",
            "language": "english" if params.translate else language,
            "duration": round(seconds, 3),
            "segments": [_segment_json(number, segment) for number, segment in enumerate(segments)],
        }
        if params.word_timestamps:
            content["words"] = list(map(_word_json, transcript.words))
    return JsonResponse(content | extras)


def _word_json(word: Word) -> Json:
    return {"word": word.text, "start": word.start, "end": word.end}


def _segment_json(number: int, segment: Segment) -> Json:
    text = segment.text.encode()
    return {
        "id": number,
        "seek": round(segment.start * 100),  # In frames of 10 ms.
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.token_ids,
        "temperature": float(segment.temperature),
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": len(text) / len(zlib.compress(text)),
        "no_speech_prob": segment.no_speech_prob,
    }


def _srt(segments: Sequence[Segment]) -> str:
    cues = (f"{_times(each, ',')}\n{_line(each).replace('-->', '->')}\n\n" for each in segments)
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


def _vtt(segments: Sequence[Segment]) -> str:
    cues = (f"{_times(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n" for each in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    return " ".join(segment.text.split())  # A blank line would end the cue.


def _times(segment: Segment, point: str) -> str:
    def timestamp(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    return f"{timestamp(segment.start)} --> {timestamp(segment.end)}"
