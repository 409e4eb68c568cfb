"""Text to speech with Piper's voices. piper-tts is under the GPL-3.0."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from omni_pipeline import Audio, PipelineError
from omni_pipeline.config.sources import PIPER_VOICE
from omni_pipeline.media.audio import change_speed
from omni_replica.engines.onnx_voice import ClauseChars, OnnxSpeaker, load_session
from omni_replica.speech import for_espeak
from omni_runtime import hub

if TYPE_CHECKING:
    from piper import PiperVoice

VOICES_REPOSITORY = "rhasspy/piper-voices"
_PAUSE_S = 0.15


class Piper(OnnxSpeaker):
    def __init__(
        self,
        model: str,
        revision: str | None = None,
        noise_scale: float | None = None,
        noise_w_scale: float | None = None,
        first_clause_chars: ClauseChars = 18,
        more_voices: tuple[str, ...] = (),
    ) -> None:
        paths = [_find_voice(each, revision) for each in (model, *more_voices)]
        for name, count in Counter(path.stem for path in paths).items():
            if count > 1:
                raise PipelineError(f'more_voices: the stage would have {count} voices named "{name}"')
        voices = {}
        for path in paths:
            voices[path.stem] = voice = _Voice(_load_model(path), noise_scale, noise_w_scale)
            prefix = "" if path == paths[0] else f"{path.stem}:"  # Many models only number their speakers.
            for speaker, number in voice.model.config.speaker_id_map.items():
                voices[prefix + speaker] = replace(voice, speaker=number)
        super().__init__(voices, paths, first_clause_chars)


@dataclass(frozen=True)
class _Voice:
    model: "PiperVoice"
    noise_scale: float | None
    noise_w_scale: float | None
    speaker: int | None = None

    @property
    def language(self) -> str | None:
        return self.model.config.espeak_voice or None

    def readable(self, words: str) -> str:
        from piper import PhonemeType

        uses_espeak = self.model.config.phoneme_type == PhonemeType.ESPEAK
        return for_espeak(words, self.language) if self.language and uses_espeak else words

    def say(self, words: str, speed: float, run_options: Any) -> Audio:
        from piper import SynthesisConfig

        config = self.model.config
        model = replace(self.model, session=_SessionWithOptions(self.model.session, run_options))
        settings = SynthesisConfig(self.speaker, config.length_scale, self.noise_scale, self.noise_w_scale)
        sounds = [part.audio_float_array for part in model.synthesize(words, settings)]
        pause = np.zeros(int(_PAUSE_S * config.sample_rate), np.float32)
        sound = Audio.from_samples(np.concatenate([*sounds, pause]), config.sample_rate)
        # Piper's own length_scale cannot shorten a phoneme below one frame, so it falls short of the speed.
        return change_speed(sound, speed)


@dataclass(frozen=True)
class _SessionWithOptions:
    """Piper has no way to give options to a run of its model."""

    session: Any
    options: Any

    def run(self, outputs: Any, inputs: Any) -> Any:
        return self.session.run(outputs, inputs, self.options)


def _load_model(path: Path) -> "PiperVoice":
    """As `PiperVoice.load`, which takes no options for its session."""
    from piper import PiperConfig, PiperVoice

    config = PiperConfig.from_dict(json.loads(Path(f"{path}.json").read_bytes()))
    return PiperVoice(load_session(path), config)


def _find_voice(model: str, revision: str | None) -> Path:
    """The .onnx file, with its .onnx.json beside it."""
    path = Path(model)
    if path.is_file():
        return path
    if path.is_dir() and len(found := list(path.glob("*.onnx"))) == 1:
        return found[0]
    voice = PIPER_VOICE.fullmatch(model)
    if voice is None:
        raise PipelineError(
            f'"{model}" is not an .onnx file, a folder with one, or a name such as en_US-ljspeech-medium'
        )
    name = "{language}/{locale}/{name}/{quality}/{model}.onnx".format(model=model, **voice.groupdict())
    found_voice = hub.fetch(VOICES_REPOSITORY, f"{name}.json", revision) and hub.fetch(
        VOICES_REPOSITORY, name, revision
    )
    if found_voice is None:
        raise PipelineError(f'{VOICES_REPOSITORY} has no voice "{model}"')
    return found_voice
