"""Text generation, embeddings and reranking with the models that transformers can load."""

from omni_replica.engines.transformers.embedder import Embedder
from omni_replica.engines.transformers.reranker import Reranker
from omni_replica.engines.transformers.stage import Transformers

__all__ = ["Embedder", "Reranker", "Transformers"]
