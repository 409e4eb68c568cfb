"""Small random models, built offline and saved as a user's model folder would be."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = {
    "vocab_size": 257,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "eos_token_id": 256,
    "bos_token_id": 256,
}
ATTENTION = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 128,
    "initializer_range": 0.3,
}
ARCHITECTURES = {
    "llama": ATTENTION | {"max_position_embeddings": 100_000},
    "mistral": ATTENTION | {"sliding_window": 8},
    "gpt2": {"num_attention_heads": 4, "initializer_range": 0.3},
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
}


def save_language_model(folder, architecture="llama", tags=(), **tokenizer_args):
    """Each byte is a token, so any character beyond ASCII is split across tokens. `tags` are special."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", **tokenizer_args
    )
    wrapped.add_tokens(list(tags), special_tokens=True)
    wrapped.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        architecture, **SIZES | {"vocab_size": len(wrapped)}, **ARCHITECTURES[architecture]
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
