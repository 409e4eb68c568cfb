"""Qwen2.5-Omni with random weights, saved in the layout of the published checkpoints."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_MARKS = {
    "audio_token": "<|AUDIO|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
}
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}<|vision_bos|><|IMAGE|><|vision_eos|>"
    "{% elif part.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def layers(
    width: int, count: int, heads: int, head_dim: int, inner: int, sections: list[int]
) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": count,
        "num_attention_heads": heads,
        "num_key_value_heads": 2,
        "head_dim": head_dim,
        "intermediate_size": inner,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections},
    }


def config_3b() -> dict[str, Any]:
    """The vocoder and the audio encoder are at transformers' defaults."""
    return {
        "text": layers(2048, 36, 16, 128, 11008, [16, 24, 24]) | {"vocab_size": 151936},
        "talker": layers(896, 24, 14, 64, 4864, [16, 16, 0]),
        "vision": {"hidden_size": 1280},
        "audio": {},
        "dit": {},
        "bigvgan": {},
    }


def _tokenizer() -> Any:
    """Each byte is a token."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", *_MARKS.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", extra_special_tokens=_MARKS
    )


def build(sizes: dict[str, Any]) -> Any:
    """Its talker never ends by itself, and makes only codes that the vocoder has."""
    tokenizer, width = _tokenizer(), sizes["text"]["hidden_size"]
    ids = {name: tokenizer.convert_tokens_to_ids(mark) for name, mark in _MARKS.items()}
    marks = {f"{kind}_token_index": ids[f"{kind}_token"] for kind in ("audio", "image", "video")}
    marks |= {
        "audio_start_token_id": ids["audio_bos_token"],
        "vision_start_token_id": ids["vision_bos_token"],
    }
    spoken = {
        f"tts_text_{name}_token_id": len(tokenizer) + at for at, name in enumerate(("start", "end", "pad"))
    }
    config: dict[str, Any] = {
        "thinker_config": marks
        | {
            "text_config": sizes["text"],
            "vision_config": sizes["vision"] | {"out_hidden_size": width},
            "audio_config": sizes["audio"] | {"output_dim": width},
        },
        "talker_config": sizes["talker"] | marks | spoken | {"embedding_size": width},
        "token2wav_config": {"dit_config": sizes["dit"], "bigvgan_config": sizes["bigvgan"]},
    }
    model = transformers.Qwen2_5OmniForConditionalGeneration(transformers.Qwen2_5OmniConfig(**config)).eval()
    dit = model.config.token2wav_config.dit_config
    with torch.no_grad():
        model.talker.codec_head.weight[dit.num_embeds :] = 0
        for layer in model.token2wav.modules():  # Or else the sound fades to almost nothing on its way.
            if isinstance(layer, torch.nn.Conv1d | torch.nn.ConvTranspose1d):
                is_wider = isinstance(layer, torch.nn.ConvTranspose1d)
                inputs = layer.in_channels * layer.kernel_size[0] / (layer.stride[0] if is_wider else 1)
                layer.weight.normal_(std=(1 if is_wider else 0.4) / inputs**0.5)
    for at, name in enumerate(("Chelsie", "Ethan")):
        voice = {
            "cond": torch.randn(1, dit.enc_emb_dim),
            "ref_mel": torch.randn(1, 300 + 100 * at, dit.mel_dim),
        }
        model.speaker_map[name] = voice | {"bos_token": len(tokenizer) + 3 + at}
    return model


def save(model: Any, folder: Path) -> str:
    model.save_pretrained(folder)
    torch.save(model.speaker_map, folder / "spk_dict.pt")
    _tokenizer().save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    sounds = transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=300)
    both = sounds.to_dict() | transformers.Qwen2VLImageProcessorPil().to_dict()
    (folder / "preprocessor_config.json").write_text(json.dumps(both))
    return str(folder)
