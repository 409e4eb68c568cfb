"""Text to speech with Kokoro. Its phonemes come from the eSpeak in piper-tts, which is under the GPL-3.0."""

from omni_replica.engines.kokoro.stage import Kokoro

__all__ = ["Kokoro"]
