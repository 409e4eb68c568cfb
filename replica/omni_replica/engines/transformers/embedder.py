"""Embeddings, pooled as a sentence-transformers model says, or else by the mean."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta

from omni_pipeline import Chunk, InvalidRequest, PipelineError, Prompt
from omni_replica import Request
from omni_replica.engines.model_kind import check_for_transformers
from omni_replica.engines.tokenizer_calls import answer_without_chat
from omni_replica.engines.transformers.single_pass import SinglePassStage
from omni_replica.toolkit.detokenizer import check_prompt_length
from omni_replica.toolkit.weights import Dtype, load_model
from omni_runtime import hub

Pooling = Literal["mean", "cls", "last"]
_POOLING_NAMES: dict[str, Pooling] = {"mean": "mean", "cls": "cls", "lasttoken": "last"}


class Embedder(SinglePassStage):
    honours = ("tokenizer_call",)

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        device: str = "auto",
        dtype: Dtype = "auto",
        pooling: Pooling | None = None,
        normalize: bool = True,
        max_batch_size: Annotated[int, Meta(ge=1)] = 32,
        max_batch_wait_ms: Annotated[float, Meta(ge=0)] = 1,
        trust_remote_code: bool = False,
    ) -> None:
        check_for_transformers(model, "embed", revision, trust_remote_code)
        from transformers import AutoModel

        hub_args: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        self.max_batch_size, self.max_batch_wait_ms = max_batch_size, max_batch_wait_ms
        loaded = load_model(AutoModel, model, device, dtype, **hub_args)
        super().__init__(loaded, model, hub_args)
        self._pooling, self._normalize = pooling or configured_pooling(model, revision), normalize

    def warm_up(self) -> None:
        self.run_batch([Request(Prompt("Hello"))])

    def run_batch(self, requests: list[Request]) -> list[Chunk | InvalidRequest]:
        prompts: list[list[int] | Chunk | InvalidRequest] = []
        for request in requests:
            try:
                if request.params.tokenizer_call:
                    prompts.append(answer_without_chat(request, self._tokenizer, self._context))
                else:
                    prompts.append(self._encode(request))
            except InvalidRequest as error:
                prompts.append(error)
        rows = [prompt for prompt in prompts if isinstance(prompt, list)]
        vectors = iter(self._embed(rows) if rows else ())
        return [Chunk(embedding=tuple(next(vectors))) if isinstance(p, list) else p for p in prompts]

    def _encode(self, request: Request) -> list[int]:
        prompt, vocabulary = request.whole_prompt, self.model.get_input_embeddings().num_embeddings
        check_prompt_length(self._tokenizer, prompt.latest_text, self._context, "input")
        tokens: list[int] = list(prompt.token_ids) or self._tokenizer.encode(prompt.latest_text)
        if not 0 < len(tokens) <= self._context:
            raise InvalidRequest(f"the input must have from 1 to {self._context} tokens", param="input")
        if max(tokens) >= vocabulary:
            raise InvalidRequest(f"token ids must be from 0 to {vocabulary - 1}", param="input")
        request.prompt_tokens = len(tokens)
        return tokens

    def _embed(self, rows: list[list[int]]) -> list[list[float]]:
        import torch

        width, pad = max(map(len, rows)), self._tokenizer.pad_token_id or 0
        tokens = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=self.model.device)
        lengths = torch.tensor(list(map(len, rows)), device=self.model.device)
        mask = torch.arange(width, device=self.model.device) < lengths[:, None]
        with torch.inference_mode():
            states = self.model(input_ids=tokens, attention_mask=mask.long()).last_hidden_state.float()
        if self._pooling == "mean":
            pooled = (states * mask[..., None]).sum(1) / lengths[:, None]
        else:
            pooled = states[torch.arange(len(rows)), lengths - 1 if self._pooling == "last" else 0]
        vectors: list[list[float]] = (
            torch.nn.functional.normalize(pooled) if self._normalize else pooled
        ).tolist()
        return vectors


def configured_pooling(model: str, revision: str | None) -> Pooling:
    def read(name: str) -> Any:
        path = hub.fetch(model, name, revision)
        return json.loads(path.read_bytes()) if path else {}

    modules = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise PipelineError(f"the model has a {min(others)} module, which this engine cannot run")
    if "Pooling" not in modules:
        return "mean"
    config = read(f"{modules['Pooling']}/config.json")
    flagged = [
        key.split("_", 2)[2] for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on
    ]
    mode = str(config.get("pooling_mode") or "+".join(flagged)).removesuffix("_tokens").removesuffix("_token")
    if mode not in _POOLING_NAMES:
        raise PipelineError(f'the model pools by "{mode}", which this engine cannot do')
    return _POOLING_NAMES[mode]
