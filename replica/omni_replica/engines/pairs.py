"""A query and a document as one input for a cross-encoder."""

from typing import Any

from omni_pipeline import InvalidRequest
from omni_replica import Request
from omni_replica.toolkit.detokenizer import check_prompt_length

PAIR_PARAMS = ("query", "truncate_prompt_tokens")
_MAX_CHARS_PER_TOKEN = 100

Pair = dict[str, list[int]]
"""The `input_ids`, and whatever else the model takes for each token."""


def encode_pair(request: Request, tokenizer: Any, context: int) -> Pair:
    """The prompt is the document. Raises InvalidRequest."""
    query, document, limit = request.params.query, request.text, request.params.truncate_prompt_tokens
    if query is None:
        raise InvalidRequest('a reranker needs a "query" to compare the text with', param="query")
    if limit is None:
        check_prompt_length(tokenizer, query + document, context, "documents")
        pair = tokenizer([query], [document])
    elif limit == -1 or tokenizer.num_special_tokens_to_add(pair=True) + 2 <= limit <= context:
        length = context if limit == -1 else limit
        texts = ([text[: length * _MAX_CHARS_PER_TOKEN]] for text in (query, document))
        pair = tokenizer(*texts, truncation=True, max_length=length)
    else:
        problem = f"truncate_prompt_tokens must be -1, or from a few tokens up to the model's {context}"
        raise InvalidRequest(problem, param="truncate_prompt_tokens")
    if (count := len(pair["input_ids"][0])) > context:
        raise InvalidRequest(
            f"the query and a document have {count} tokens, but the model takes {context}; "
            'to cut them, set "truncate_prompt_tokens": -1',
            param="documents",
        )
    request.prompt_tokens = count
    return {name: rows[0] for name, rows in pair.items()}
