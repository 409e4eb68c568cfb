"""Small random models that take images or audio, saved as a user's model folder would be."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

TEXT = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'MEDIUM' }}{% endfor %}{{ '\\n' }}"
    "{% endfor %}assistant:"
)


def byte_tokenizer(*special):
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def save(folder, model_class, config, processor):
    torch.manual_seed(0)
    model = model_class(config).eval()
    model.save_pretrained(folder)
    # For Qwen2-Audio, transformers writes one level more than the published layout, which vLLM reads.
    weights = load_file(folder / "model.safetensors")
    weights = {name.replace(".model.model.", ".model."): tensor for name, tensor in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    processor.save_pretrained(folder)
    return model, processor


def save_idefics3(folder):
    """One of the few vision models that vLLM imports without torchvision."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_tokenizer(
        "<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles
    )
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Idefics3Config(
        vision_config=vision | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        text_config=TEXT | {"model_type": "llama", "pad_token_id": 0},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    size = {"longest_edge": 32}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(size=size, max_image_size=size),
        tokenizer,
        image_seq_len=4,
        chat_template=TEMPLATE.replace("MEDIUM", "<image>"),
    )
    return save(folder, transformers.Idefics3ForConditionalGeneration, config, processor)


def save_qwen2_audio(folder):
    marks = ("<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>")
    tokenizer = byte_tokenizer(*marks)
    config = transformers.Qwen2AudioConfig(
        audio_config={
            "d_model": 32,
            "encoder_layers": 1,
            "encoder_attention_heads": 1,
            "encoder_ffn_dim": 32,
        },
        text_config=TEXT | {"architectures": ["Qwen2ForCausalLM"]},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    processor = transformers.Qwen2AudioProcessor(
        transformers.WhisperFeatureExtractor(feature_size=128),
        tokenizer,
        chat_template=TEMPLATE.replace("MEDIUM", "".join(marks)),
    )
    return save(folder, transformers.Qwen2AudioForConditionalGeneration, config, processor)
