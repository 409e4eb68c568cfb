"""A stage's answers to a `TokenizerCall`. Each is one chunk, whose text is the JSON that the caller gets."""

from collections.abc import Sequence
from typing import Any

import msgspec

from omni_pipeline import Chunk, InvalidRequest
from omni_replica import Request


def tokenized(request: Request, tokenizer: Any, tokens: Sequence[int], max_model_len: int) -> Chunk:
    call = request.params.tokenizer_call
    names = tokenizer.convert_ids_to_tokens(tokens) if call and call.return_token_strs else None
    answer = {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens, "token_strs": names}
    return _unless_sent(request, answer)


def detokenized(request: Request, tokenizer: Any) -> Chunk:
    tokens = request.prompt.token_ids
    if max(tokens, default=0) >= len(tokenizer):
        raise InvalidRequest(f"token ids must be from 0 to {len(tokenizer) - 1}", param="tokens")
    return _unless_sent(request, {"prompt": tokenizer.decode(list(tokens), skip_special_tokens=False)})


def answer_without_chat(request: Request, tokenizer: Any, max_model_len: int) -> Chunk:
    """For a model that has no chat template, such as an embedder."""
    call = request.params.tokenizer_call
    assert call
    if call.decodes:
        return detokenized(request, tokenizer)
    if request.prompt.messages:
        raise InvalidRequest('this model takes no messages; give a "prompt"', param="messages")
    tokens = tokenizer.encode(request.prompt.text, add_special_tokens=call.add_special_tokens)
    return tokenized(request, tokenizer, tokens, max_model_len)


def _unless_sent(request: Request, answer: dict[str, Any]) -> Chunk:
    """An earlier attempt may have been lost between its answer and its end."""
    return Chunk("" if request.committed.text else msgspec.json.encode(answer).decode())
