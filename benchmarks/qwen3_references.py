"""The baselines for Qwen3-TTS and Qwen3-Omni: their references, on random weights and in whole batches.

They are called directly, with no HTTP and no wait for a batch to fill, which favours them. Neither streams,
so a batch's first audio comes with its last. Their vocoders take 16 speeches at a time, to fit in memory.
"""

import json
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

_VOCODER_ROWS = 16


class Batch(NamedTuple):
    rows: int
    seconds: float
    speech_s: float

    def __str__(self) -> str:
        speed = f"{self.speech_s / self.seconds:.1f} s of speech a second"
        return f"the reference, a batch of {self.rows}: first audio {self.seconds:.2f} s; {speed}"


def tts_batches(python: str, folder: str, text: str, frames: int, sizes: Sequence[int]) -> Iterator[Batch]:
    """`python` is that of an environment with the qwen-tts package."""
    script = Path(__file__).parent / "peers/qwen_tts_batches.py"
    command = [python, str(script), folder, text, *map(str, (frames, *sizes))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield from (Batch(**json.loads(line)) for line in process.stdout or () if line.startswith("{"))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def omni_batches(
    folder: str, question: str, tokens: int, frames: int, sizes: Sequence[int]
) -> Iterator[Batch]:
    import torch
    import transformers

    from omni_models.qwen3_omni.checkpoint import load_config
    from omni_models.qwen3_omni.prompts import PromptEncoder
    from omni_pipeline import Message, Prompt
    from omni_replica.toolkit import load_part

    torch.backends.cuda.enable_cudnn_sdp(False)  # It would compile a kernel for each length.
    config = load_config(folder, None)
    kind: Any = transformers.Qwen3OmniMoeForConditionalGeneration
    model = load_part(lambda: kind(config), folder, "", load_format="dummy")
    end = torch.tensor([config.talker_config.codec_eos_token_id], device=model.device)
    model.talker.codec_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, end, -torch.inf)
    )
    decode = model.code2wav.chunked_decode
    model.code2wav.chunked_decode = lambda codes, **options: torch.cat(
        [decode(part, **options) for part in codes.split(_VOCODER_ROWS)]
    )
    asked = Prompt(messages=(Message("user", question),))
    prompt = PromptEncoder(folder, None, 4096).read(asked)["input_ids"].to(model.device)
    for rows in sizes:
        if rows > 1:  # This optimization copies the chosen experts for each row, and runs out of memory.
            model.thinker._optimize_model_for_decode = model.talker._optimize_model_for_decode = nullcontext
        prompts = prompt.repeat(rows, 1)
        for written, spoken in ((4, 2), (tokens, frames)):  # The first only warms it up.
            began = time.perf_counter()
            _, sounds = model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                thinker_min_new_tokens=written,
                thinker_max_new_tokens=written,
                talker_max_new_tokens=spoken + 1,  # The last step's frame is never completed.
            )
            samples = sum(each.cpu().numel() for each in sounds)
        yield Batch(rows, time.perf_counter() - began, samples / 24_000)
