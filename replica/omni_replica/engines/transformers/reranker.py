"""Scores how well a document answers a query, with a cross-encoder."""

from typing import Annotated, Any

from msgspec import Meta

from omni_pipeline import Chunk, InvalidRequest, Prompt, SamplingParams
from omni_replica import Request
from omni_replica.engines.model_kind import check_for_transformers
from omni_replica.engines.pairs import PAIR_PARAMS, Pair, encode_pair
from omni_replica.engines.tokenizer_calls import answer_without_chat
from omni_replica.engines.transformers.single_pass import SinglePassStage
from omni_replica.toolkit.weights import Dtype, load_model


class Reranker(SinglePassStage):
    honours = (*PAIR_PARAMS, "tokenizer_call")

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        device: str = "auto",
        dtype: Dtype = "auto",
        sigmoid: bool | None = None,
        max_batch_size: Annotated[int, Meta(ge=1)] = 32,
        max_batch_wait_ms: Annotated[float, Meta(ge=0)] = 1,
        trust_remote_code: bool = False,
    ) -> None:
        check_for_transformers(model, "rerank", revision, trust_remote_code)
        from transformers import AutoModelForSequenceClassification

        hub_args: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        self.max_batch_size, self.max_batch_wait_ms = max_batch_size, max_batch_wait_ms
        loaded = load_model(AutoModelForSequenceClassification, model, device, dtype, True, **hub_args)
        super().__init__(loaded, model, hub_args)
        self._sigmoid = _wants_sigmoid(self.model.config) if sigmoid is None else sigmoid

    def warm_up(self) -> None:
        self.run_batch([Request(Prompt("Hello"), SamplingParams(query="Hello"))])

    def run_batch(self, requests: list[Request]) -> list[Chunk | InvalidRequest]:
        prepared = [self._prepare(request) for request in requests]
        pairs = [each for each in prepared if isinstance(each, dict)]
        scores = iter(self._score(pairs) if pairs else ())
        return [Chunk(scores=(next(scores),)) if isinstance(each, dict) else each for each in prepared]

    def _prepare(self, request: Request) -> Pair | Chunk | InvalidRequest:
        try:
            if request.params.tokenizer_call:
                return answer_without_chat(request, self._tokenizer, self._context)
            return encode_pair(request, self._tokenizer, self._context)
        except InvalidRequest as error:
            return error

    def _score(self, pairs: list[Pair]) -> list[float]:
        import torch

        inputs = self._tokenizer.pad(pairs, return_tensors="pt").to(self.model.device)
        with torch.inference_mode():
            logits = self.model(**inputs).logits[:, 0].float()
        scores: list[float] = (logits.sigmoid() if self._sigmoid else logits).tolist()
        return scores


def _wants_sigmoid(config: Any) -> bool:
    """As in sentence-transformers and vLLM, unless the config says that scores are to stay as they are."""
    named = getattr(config, "sentence_transformers", {}).get("activation_fn")
    named = named or getattr(config, "sbert_ce_default_activation_function", None) or ""
    return not named.endswith("Identity") and config.problem_type != "regression"
