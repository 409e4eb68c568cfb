"""Loads Kokoro's ONNX model and its voices, and runs it."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_pipeline import Audio, PipelineError
from omni_pipeline.errors import unknown
from omni_pipeline.media.audio import change_speed
from omni_replica.engines.kokoro import phonemes
from omni_replica.engines.onnx_voice import ClauseChars, OnnxSpeaker, load_session
from omni_replica.speech import for_espeak
from omni_runtime import hub

log = logging.getLogger(__name__)

SAMPLE_RATE = 24_000
MAX_PHONEMES = 510
_STYLE_WIDTH = 256
_BEST_VOICE = "af_heart"
_LEAD_S, _PAUSE_S, _SILENCE = 0.05, 0.2, 0.005
_OWN_SPEEDS = (0.5, 2)
"""Beyond these, the model's own pace strays from the speed that it is given, so the sound is stretched."""


class Kokoro(OnnxSpeaker):
    def __init__(
        self,
        model: str = "onnx-community/Kokoro-82M-v1.0-ONNX",
        revision: str | None = None,
        weights: str = "onnx/model.onnx",
        voices_folder: str | None = None,
        default_voice: str | None = None,
        first_clause_chars: ClauseChars = 18,
    ) -> None:
        files = _voice_files(model, revision, voices_folder)
        default_voice = default_voice or (_BEST_VOICE if _BEST_VOICE in files else next(iter(files)))
        if default_voice not in files:
            raise PipelineError(f"default_voice: {unknown('voice', default_voice, files)}")
        styles = {name: _read_styles(files[name]) for name in (default_voice, *files)}
        weights_file = _required_file(model, weights, revision)
        tokenizer = json.loads(_required_file(model, "tokenizer.json", revision).read_bytes())
        network = _Network(load_session(weights_file), tokenizer["model"]["vocab"], phonemes.Phonemizer())
        voices = {
            name: _Voice(network, each, phonemes.ESPEAK_VOICES[name[0]]) for name, each in styles.items()
        }
        super().__init__(voices, [weights_file, *map(files.__getitem__, voices)], first_clause_chars)


@dataclass(frozen=True)
class _Network:
    session: Any
    vocabulary: dict[str, int]
    phonemize: phonemes.Phonemizer


@dataclass(frozen=True)
class _Voice:
    network: _Network
    styles: NDArray[np.float32]
    """A row for each length of input."""
    language: str

    def readable(self, words: str) -> str:
        return for_espeak(words, self.language)

    def say(self, words: str, speed: float, run_options: Any) -> Audio:
        network, own_speed = self.network, min(max(speed, _OWN_SPEEDS[0]), _OWN_SPEEDS[1])
        known = "".join(filter(network.vocabulary.__contains__, network.phonemize(words, self.language)))
        sounds = [self._run(each, own_speed, run_options) for each in phonemes.split(known, MAX_PHONEMES)]
        if not sounds:
            return Audio(b"", SAMPLE_RATE)
        return change_speed(Audio.from_samples(np.concatenate(sounds), SAMPLE_RATE), speed / own_speed)

    def _run(self, piece: str, speed: float, run_options: Any) -> NDArray[np.float32]:
        inputs = {
            "input_ids": np.array([[0, *map(self.network.vocabulary.__getitem__, piece), 0]], np.int64),
            "style": self.styles[None, len(piece) - 1],
            "speed": np.array([speed], np.float32),
        }
        (waveform,) = self.network.session.run(None, inputs, run_options)
        return _trimmed(np.asarray(waveform).ravel().clip(-1, 1), speed)


def _trimmed(samples: NDArray[np.float32], speed: float) -> NDArray[np.float32]:
    """The model puts about 0.3 s of silence before its words, and 0.5 s after them, even in mid-sentence."""
    loud = np.flatnonzero(abs(samples) > _SILENCE)
    if not loud.size:
        return samples
    lead, pause = (int(seconds * SAMPLE_RATE / speed) for seconds in (_LEAD_S, _PAUSE_S))
    return samples[max(loud[0] - lead, 0) : loud[-1] + pause]


def _required_file(model: str, name: str, revision: str | None) -> Path:
    if (path := hub.fetch(model, name, revision)) is None:
        raise PipelineError(f"{model} has no {name}; the kokoro engine needs Kokoro's ONNX export")
    return path


def _voice_files(model: str, revision: str | None, folder: str | None) -> dict[str, Path]:
    found = sorted(Path(folder).glob("*.bin")) if folder else hub.fetch_all(model, "voices/*.bin", revision)
    # A name is a language's letter, a gender's letter, and a given name. "af.bin" is of an earlier model.
    files = {path.stem: path for path in found if path.stem[0] in phonemes.ESPEAK_VOICES and "_" in path.stem}
    if not files:
        where = f"voices_folder: {folder} has no" if folder else f"{model} came with no"
        raise PipelineError(
            f"{where} voice file in a language that this engine reads, such as {_BEST_VOICE}.bin; "
            'set "voices_folder" in engine_args to a folder that has some'
        )
    if others := [path.stem for path in found if path.stem not in files]:
        log.info("left out, as their names show no language that this engine reads: %s", ", ".join(others))
    return files


def _read_styles(path: Path) -> NDArray[np.float32]:
    size, expected = path.stat().st_size, MAX_PHONEMES * _STYLE_WIDTH * 4
    if size < expected or size % (_STYLE_WIDTH * 4):
        raise PipelineError(f"{path} is not a Kokoro voice: it has {size:,} bytes, and not {expected:,}")
    return np.fromfile(path, "<f4", MAX_PHONEMES * _STYLE_WIDTH).reshape(MAX_PHONEMES, _STYLE_WIDTH)
