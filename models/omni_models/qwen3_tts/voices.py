"""Which voice a request asks for, and whether the checkpoint can make it."""

from typing import NamedTuple

from omni_models.qwen3_tts.config import Kind, ModelConfig
from omni_pipeline import InvalidRequest, PipelineError, SamplingParams, VoiceSample
from omni_pipeline.sampling import DEFAULT_VOICE_NAMES

_TASKS: dict[Kind, str] = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}
_LANGUAGE_NAMES = {
    "de": "german",
    "en": "english",
    "es": "spanish",
    "fr": "french",
    "it": "italian",
    "ja": "japanese",
    "ko": "korean",
    "pt": "portuguese",
    "ru": "russian",
    "zh": "chinese",
}


class Voice(NamedTuple):
    language: int | None
    """Its code in the talker's vocabulary. With None, the model goes by the text."""
    speaker: int | None
    instructions: str | None
    sample: VoiceSample | None


class Voices:
    def __init__(self, config: ModelConfig, default_voice: str | None) -> None:
        talker, self._kind = config.talker_config, config.tts_model_type
        self._task = _TASKS[self._kind]
        self.takes_instructions = self._kind != "base" and config.tts_model_size != "0b6"
        self._languages = talker.codec_language_id
        presets = talker.spk_id if self._kind == "custom_voice" else {}
        self.speakers = {name.lower(): code for name, code in presets.items()}
        self._dialects = {name.lower(): each for name, each in talker.spk_is_dialect.items() if each}
        self._default = default_voice.lower() if default_voice else next(iter(self.speakers), None)
        if default_voice and self._default not in self.speakers:
            raise PipelineError(f"default_voice: {self._no_speaker(default_voice)}")

    def choose(self, params: SamplingParams) -> Voice:
        """Raises InvalidRequest for what this checkpoint cannot do."""
        if params.task_type not in (None, self._task):
            problem = f"this is a {self._task} model; serve Qwen3-TTS-12Hz-1.7B-{params.task_type} instead"
            raise InvalidRequest(problem, param="task_type")
        if params.voice_sample and self._kind != "base":
            problem = f"a {self._task} model cannot clone a voice; the Base models can"
            raise InvalidRequest(problem, param="voice_sample")
        instructions = params.instructions if self.takes_instructions else None
        name = None if params.voice_sample else self._speaker(params.voice or "default")
        if self._kind == "base" and not params.voice_sample:
            raise InvalidRequest(
                "a Base model has no voice of its own: name an uploaded voice, or give a recording to clone; "
                "the CustomVoice models have preset voices",
                param="voice",
            )
        language = self._language(params.language or "auto")
        if language in ("auto", "chinese") and name in self._dialects:
            language = str(self._dialects[name])
        speaker = self.speakers[name] if name else None
        return Voice(self._languages.get(language), speaker, instructions, params.voice_sample)

    def _speaker(self, asked: str) -> str | None:
        if (name := asked.lower()) in self.speakers:
            return name
        if name in DEFAULT_VOICE_NAMES:
            return self._default
        raise InvalidRequest(self._no_speaker(asked), param="voice")

    def _no_speaker(self, asked: str) -> str:
        if self.speakers:
            return f'unknown voice "{asked}"; the voices are {", ".join(self.speakers)}'
        return (
            f'unknown voice "{asked}": a {self._task} model has no preset voices; the CustomVoice models do'
        )

    def _language(self, asked: str) -> str:
        name = _LANGUAGE_NAMES.get(asked.lower().replace("_", "-").partition("-")[0], asked.lower())
        names = ["auto", *(each for each in self._languages if "dialect" not in each)]
        if name not in names:
            raise InvalidRequest(
                f'unknown language "{asked}"; give one of {", ".join(names)}, or a code such as "en"',
                param="language",
            )
        return name
