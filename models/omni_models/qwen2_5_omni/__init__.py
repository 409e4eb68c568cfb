"""Qwen2.5-Omni: a thinker that writes, a talker that makes codes of speech, and a vocoder."""
