"""A batch job's output folder. Media files are written before the line of results.jsonl that names them."""

import asyncio
import fcntl
import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from omni_head.api.outputs import OmniOutput
from omni_head.batch.prompt_file import Line
from omni_pipeline import OmniError, PipelineError

Json = dict[str, Any]
FORMAT = 1
_LINE_START = b'{"format":'
RESULTS, ERRORS = "results.jsonl", "errors.jsonl"
_encode = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode


class _ResultHeader(msgspec.Struct):
    format: int
    pipeline: str
    key: str


class Results:
    """Writes a batch job's results, and knows which prompts already have one.

    A prompt's key is a hash of its line's text, so lines may be added, removed and moved between runs.
    """

    def __init__(
        self, folder: Path, pipeline: str, files: tuple[BinaryIO, BinaryIO], index: sqlite3.Connection
    ) -> None:
        self._folder, self._pipeline, self._index = folder, pipeline, index
        self._results, self._errors = files
        index.executescript(
            "CREATE TABLE done (key TEXT PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE seen (digest BLOB PRIMARY KEY, times INTEGER) WITHOUT ROWID;"
        )
        index.executemany("INSERT OR IGNORE INTO done VALUES (?)", ((key,) for key in self._recover()))

    @classmethod
    @contextmanager
    def open(cls, folder: Path, pipeline: str) -> Iterator["Results"]:
        with ExitStack() as stack:
            results = stack.enter_context((folder / RESULTS).open("a+b"))
            try:
                fcntl.flock(results, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise PipelineError(f"{folder}: another run is writing to this folder") from None
            errors = stack.enter_context((folder / ERRORS).open("ab"))
            # With no name, the database is a temporary file, so memory does not grow with the job.
            opened = cls(
                folder, pipeline, (results, errors), stack.enter_context(closing(sqlite3.connect("")))
            )
            errors.truncate(0)
            yield opened

    def key_if_due(self, line: Line) -> str | None:
        """The line's key, or None if it already has a result.

        Call it once for each line, in order, because identical lines are told apart by counting them.
        """
        digest = hashlib.blake2b(line.text.encode(errors="surrogatepass"), digest_size=12).digest()
        self._index.execute(
            "INSERT INTO seen VALUES (?, 0) ON CONFLICT DO UPDATE SET times = times + 1", (digest,)
        )
        (times,) = self._index.execute("SELECT times FROM seen WHERE digest = ?", (digest,)).fetchone()
        key = f"{digest.hex()}-{times}"
        return None if self._index.execute("SELECT 1 FROM done WHERE key = ?", (key,)).fetchone() else key

    async def add(self, line: Line, key: str, label: Any, output: OmniOutput) -> None:
        stem = f"{line.number:06}-{key[:8]}"
        answers = []
        for choice in output.outputs:
            answers.append(answer := _describe(choice))
            if choice.audio or choice.image_files or choice.videos:
                name = f"{stem}-{choice.index}" if output.other_choices else stem
                answer |= await asyncio.to_thread(self._save_media, name, choice)
        record = {"format": FORMAT, "pipeline": self._pipeline, "key": key, "line": line.number, "id": label}
        _append(self._results, record | answers[0] | ({"choices": answers} if output.other_choices else {}))

    def add_error(self, line: Line, label: Any, error: OmniError) -> None:
        message = str(error).encode(errors="replace").decode()
        _append(
            self._errors,
            {"format": FORMAT, "line": line.number, "id": label, "code": error.code, "error": message},
        )

    def _save_media(self, stem: str, output: OmniOutput) -> Json:
        images = {
            f"{stem}.{number}.{image.format}": image.data for number, image in enumerate(output.image_files)
        }
        audio = {f"{stem}.wav": output.audio.to_wav()} if output.audio else {}
        videos = {f"{stem}.{number}.mp4": video.data for number, video in enumerate(output.videos)}
        for name, content in (images | videos | audio).items():
            (self._folder / name).write_bytes(content)
        names = {"audio": next(iter(audio), None), "images": list(images), "videos": list(videos)}
        return {kind: files for kind, files in names.items() if files}

    def _recover(self) -> Iterator[str]:
        """Yields the keys that already have a result. Removes the last line if it was only partly written."""
        self._results.seek(0)
        for number, line in enumerate(self._results, 1):
            place = f"{self._folder / RESULTS}:{number}"
            try:
                header = msgspec.json.decode(line, type=_ResultHeader)
            except ValueError as error:
                if not line.endswith(b"\n") and line.startswith(_LINE_START[: len(line)]):
                    self._results.truncate(self._results.tell() - len(line))
                elif line.strip():
                    raise PipelineError(
                        f"{place}: not a result ({error}); remove it, or use another folder"
                    ) from None
                continue
            if header.format != FORMAT:
                raise PipelineError(
                    f"{place}: it is in format {header.format}, and this version reads {FORMAT}"
                )
            if header.pipeline != self._pipeline:
                raise PipelineError(
                    f'{place}: it comes from pipeline "{header.pipeline}"; use another folder'
                )
            if not line.endswith(b"\n"):
                self._results.write(b"\n")
            yield header.key


def _describe(output: OmniOutput) -> Json:
    usage = next((each for each in reversed(output.metrics.values()) if each.prompt_tokens is not None), None)
    optional = {
        "reasoning": output.reasoning,
        "tool_calls": [call.as_openai() for call in output.tool_calls],
        "logprobs": [[token.text, token.logprob] for token in output.logprobs],
        "prompt_logprobs": [[token.text, token.logprob] for token in output.prompt_logprobs],
        "segments": [{"start": each.start, "end": each.end, "text": each.text} for each in output.segments],
        "words": [{"start": each.start, "end": each.end, "word": each.text} for each in output.words],
        "embedding": output.embedding,
        "scores": output.scores,
        "items": output.items,
        "usage": usage
        and {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens},
    }
    parsed = {} if output.json is None else {"json": output.json}
    return {"text": output.text, **parsed, "finish_reason": output.finish_reason} | {
        k: v for k, v in optional.items() if v
    }


def _append(file: BinaryIO, record: Json) -> None:
    file.write(_encode(record) + b"\n")
    file.flush()
