"""What an embedding model gives when it is called as its model card says."""

import functools

import torch
import transformers

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The cat sleeps.", "A much longer sentence, which makes the others need padding.", "déjà vu"]


@functools.cache
def embed_directly():
    """The vectors of SENTENCES, each made alone, and the count of their tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    model = transformers.AutoModel.from_pretrained(EMBEDDER)
    with torch.inference_mode():
        states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in SENTENCES]
    means = torch.stack([each.mean(0) for each in states])
    return torch.nn.functional.normalize(means).numpy(), sum(map(len, states))
