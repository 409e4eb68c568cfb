"""What the `piper` and `kokoro` engines share: an ONNX model that speaks a sentence or a clause at a time."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Protocol

from msgspec import Meta

from omni_pipeline import Audio, Chunk, InvalidRequest, Prompt
from omni_pipeline.errors import unknown
from omni_pipeline.sampling import DEFAULT_VOICE_NAMES
from omni_replica import Request, Stage
from omni_replica.speech import SentenceStream
from omni_wire.messages import CALLER

ClauseChars = Annotated[int, Meta(ge=1)] | None


class Voice(Protocol):
    @property
    def language(self) -> str | None: ...

    def readable(self, words: str) -> str:
        """The part of `words` that this voice can say."""

    def say(self, words: str, speed: float, run_options: Any) -> Audio:
        """Gives `run_options` to each run of the ONNX model, so that an abort can stop it."""


class OnnxSpeaker(Stage):
    """Each chunk is a sentence or a clause, with its text, so the committed text shows where to resume."""

    recovery = "continue"
    streams_input = True
    honours = ("voice", "speed")

    def __init__(
        self, voices: Mapping[str, Voice], files: Iterable[Path], first_clause_chars: int | None
    ) -> None:
        """The first of `voices` is the default. `files` are all that decides how they sound."""
        self.voices = tuple(voices)
        self.revision = _digest(files)
        self._voices = dict.fromkeys(DEFAULT_VOICE_NAMES, voices[self.voices[0]]) | dict(voices)
        self._first_clause_chars = first_clause_chars

    def warm_up(self) -> None:
        list(self.run(Request(Prompt(text="Hello."))))

    def run(self, request: Request) -> Iterator[Chunk]:
        # A caller may wait to hear one sentence before it sends the next, so its text is never held back.
        is_from_a_stage = request.sources and CALLER not in request.sources
        first_clause_chars = self._first_clause_chars if is_from_a_stage else None
        name, speed = request.params.voice or "default", request.params.speed or 1
        if (voice := self._voices.get(name)) is None:
            known = dict.fromkeys((*self.voices, *self._voices))
            raise InvalidRequest(unknown("voice", name, known), param="voice")
        run_options = _stopped_by_abort(request)
        has_words = has_spoken = request.committed.audio is not None
        for sentence in SentenceStream(request, voice.language, first_clause_chars):
            words = voice.readable(sentence.words)
            has_words, has_spoken = has_words or bool(sentence.words), has_spoken or bool(words)
            yield Chunk(sentence.text, audio=voice.say(words, speed, run_options) if words else None)
        if has_words and not has_spoken:
            raise InvalidRequest(
                f'none of the text is in a script that a voice for "{voice.language}" can read; '
                "use a voice for the language of the text",
                param="voice",
            )


def load_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Idle threads otherwise spin, and take the cores from the stage that is writing the next words.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[object] = ["CPUExecutionProvider"]
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers = [("CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"})]
    return onnxruntime.InferenceSession(str(path), options, providers)


def _stopped_by_abort(request: Request) -> Any:
    """Options that stop the model in mid-sentence. A long sentence can take seconds on a CPU."""
    import onnxruntime

    options = onnxruntime.RunOptions()
    options.log_severity_level = 4  # onnxruntime would log each stop as an error.
    request.on_abort(lambda: setattr(options, "terminate", True))
    return options


def _digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16]
