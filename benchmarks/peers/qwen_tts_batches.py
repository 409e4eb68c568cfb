"""Times the qwen-tts package on random weights. It runs in that package's environment.

python qwen_tts_batches.py FOLDER TEXT FRAMES ROWS...   prints a line of JSON for each size of batch
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from qwen_tts import Qwen3TTSModel, Qwen3TTSTokenizer
from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model
from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration, Qwen3TTSProcessor

VOCODER_ROWS = 16


def build(folder: Path) -> Any:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    config = Qwen3TTSConfig(**json.loads((folder / "config.json").read_bytes()))
    codec_config = Qwen3TTSTokenizerV2Config(
        **json.loads((folder / "speech_tokenizer/config.json").read_bytes())
    )
    with torch.device(device):
        model = Qwen3TTSForConditionalGeneration._from_config(config, dtype=dtype).eval()
        codec = Qwen3TTSTokenizer()
        codec.model = Qwen3TTSTokenizerV2Model._from_config(codec_config, dtype=dtype).eval()
    codec.config, codec.device = codec_config, torch.device(device)
    decode = codec.model.decoder.chunked_decode
    codec.model.decoder.chunked_decode = lambda codes: torch.cat(list(map(decode, codes.split(VOCODER_ROWS))))
    model.load_speech_tokenizer(codec)
    end = torch.tensor([config.talker_config.codec_eos_token_id], device=device)
    model.talker.codec_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, end, -torch.inf)
    )
    defaults = json.loads((folder / "generation_config.json").read_bytes())
    return Qwen3TTSModel(model, Qwen3TTSProcessor.from_pretrained(folder), defaults)


def main(folder: str, text: str, frames: str, *sizes: str) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would compile a kernel for each length.
    reference = build(Path(folder))
    speaker = reference.get_supported_speakers()[0]
    for rows in map(int, sizes):
        for count in (2, int(frames)):  # The first only warms it up.
            began = time.perf_counter()
            # It drops its last frame.
            sounds, rate = reference.generate_custom_voice([text] * rows, speaker, max_new_tokens=count + 1)
        result = {
            "rows": rows,
            "seconds": time.perf_counter() - began,
            "speech_s": sum(map(len, sounds)) / rate,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
