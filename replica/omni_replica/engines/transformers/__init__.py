"""Text generation with any causal language model that transformers can load."""

from omni_replica.engines.transformers.stage import Transformers

__all__ = ["Transformers"]
