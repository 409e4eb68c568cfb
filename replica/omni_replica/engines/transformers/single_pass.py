"""The base of the stages that answer a batch with one pass through their model: embedding and reranking."""

from typing import Any

from omni_replica import Stage
from omni_replica.toolkit.weights import describe_model, load_processor, loaded_revision


class SinglePassStage(Stage):
    def __init__(self, loaded: Any, model: str, hub_args: dict[str, Any]) -> None:
        """`loaded` is the network that `model` names."""
        from transformers import AutoTokenizer

        self.model = loaded
        self.revision = loaded_revision(model, hub_args["revision"])
        self._tokenizer = load_processor(AutoTokenizer, model, **hub_args)
        positions = getattr(loaded.config, "max_position_embeddings", None) or 512
        self._context: int = min(positions, self._tokenizer.model_max_length)
        self._description = describe_model(loaded, model, self._context, **hub_args)

    def describe(self) -> dict[str, Any]:
        return self._description
