"""A client of the heads, on a new connection for each call."""

import asyncio
import json

import aiohttp

from tests.cluster import PATIENCE_S


class Caller:
    def __init__(self, url, keys, ssl=True):
        self.url, self.keys, self._ssl = url, keys, ssl

    @classmethod
    def of(cls, release, secret="omni-keys", ssl=None):
        """Through the heads' Service."""
        service = release.call("services/omni-head")["spec"]
        url = f"{'https' if ssl else 'http'}://{service['clusterIP']}:{service['ports'][0]['port']}"
        return cls(url, release.secret(secret), ssl or True)

    async def call(self, path, key=None, body=None):
        """The status and the text. `key` names one in the Secret."""
        headers = {"Authorization": f"Bearer {self.keys[key]}"} if key else {}
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=PATIENCE_S)) as session,
            session.request(
                "POST" if body else "GET", self.url + path, json=body, headers=headers, ssl=self._ssl
            ) as response,
        ):
            return response.status, await response.text()

    async def complete(self, max_tokens, prompt="hello", model="test"):
        """The text of a stream, which must end well."""
        body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "stream": True}
        status, text = await self.call("/v1/completions", "api-key", body)
        *events, end = (line.removeprefix("data: ") for line in text.splitlines() if line)
        assert (status, end) == (200, "[DONE]"), text[-500:]
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)

    async def until_the_store_answers(self):
        async with asyncio.timeout(PATIENCE_S):
            while (await self.call("/v1/audio/voices", "api-key"))[0] != 200:
                await asyncio.sleep(0.1)

    async def admin(self, what):
        status, text = await self.call(f"/admin/{what}", "admin-key")
        assert status == 200, text
        return json.loads(text)[what]
