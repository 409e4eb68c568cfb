"""Stages that are another server, which speaks OpenAI's API."""

from omni_replica.engines.openai.chat import Chat
from omni_replica.engines.openai.media import Embed, Images, Speech, Transcription

__all__ = ["Chat", "Embed", "Images", "Speech", "Transcription"]
