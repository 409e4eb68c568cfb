"""Qwen2.5-Omni, on a tiny random checkpoint."""
