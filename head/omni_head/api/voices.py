"""The voices of Omni and AsyncOmni."""

import asyncio
from pathlib import Path
from typing import Any

from omni_head.api.client import Client
from omni_head.requests import voices
from omni_head.requests.validation import convert
from omni_head.scheduling.job import DEFAULT_TENANT
from omni_pipeline.errors import NotFound, brief


async def add(client: Client, name: str, ref_audio: Any, ref_text: str | None) -> None:
    from omni_head.api import media

    name, ref_text = convert(name, str, within="name"), convert(ref_text or "", str, within="ref_text")
    rate = voices.cloning_stage(client.head, [client.job_builder.version]).input_sample_rate
    sample = await asyncio.to_thread(media.read_voice, ref_audio, ref_text, rate, Path())
    await voices.upload(client.head, DEFAULT_TENANT, name, sample)


async def remove(client: Client, name: str) -> None:
    if not await client.head.voices.remove(DEFAULT_TENANT, convert(name, str, within="name")):
        raise NotFound(f'there is no uploaded voice "{brief(name)}"', param="name")


async def names(client: Client) -> list[str]:
    uploaded = await client.head.voices.all(DEFAULT_TENANT)
    return [*voices.own_voices(client.head, [client.job_builder.version]), *(each.name for each in uploaded)]
