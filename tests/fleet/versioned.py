"""Pipelines whose stage code a test edits, and load that shows which versions have answered."""

import asyncio
from collections import Counter

import yaml

from tests.cluster import until

CODE = """
import asyncio
from omni_replica import Stage
from words import WORD


class Writes(Stage):
    recovery = "replay"
    honours = ("max_tokens",)

    def __init__(self, mark="a", fails_on=None, loads=True):
        if not loads:
            raise RuntimeError("no such weights")
        self.mark, self.fails_on = mark, fails_on

    async def run(self, request):
        if self.fails_on is not None and self.fails_on in request.prompt.text:
            raise RuntimeError("a new bug")
        for _ in range(request.params.max_tokens or 4):
            await asyncio.sleep(0.02)
            yield f"{WORD}{self.mark} "


class Repeats(Stage):
    recovery = "replay"
    streams_input = True

    def __init__(self, mark="a"):
        self.mark = mark

    async def run(self, request):
        async for chunk in request.stream():
            yield "".join(f"{word}{self.mark} " for word in chunk.text.split())
"""


class Project:
    """A pipeline file and its stage code. Each word of an answer names the versions behind it."""

    def __init__(self, folder, name="test"):
        self.folder, self.name, self.path = folder, name, folder / f"{name}.yaml"
        (folder / "marks.py").write_text(CODE)
        self.set_word("x")

    def set_word(self, word):
        (self.folder / "words.py").write_text(f"WORD = {word!r}\n")

    def write(self, mark="a", second=None, top=None, **keys):
        arguments = {"mark": mark} | {key: keys.pop(key) for key in ("fails_on", "loads") if key in keys}
        stages = [{"name": "write", "engine": "marks.py:Writes", "engine_args": arguments, **keys}]
        if second:
            stages.append({"name": "repeat", "engine": "marks.py:Repeats", "engine_args": {"mark": second}})
        self.path.write_text(yaml.safe_dump({"name": self.name, **(top or {}), "stages": stages}))
        return self.path


async def word_from(head, tokens=4, **body):
    """The one word of a whole answer."""
    words = (await head.stream(tokens, **body).whole()).split()
    assert len(words) == tokens and len(set(words)) == 1, f"an answer is cut short or mixes versions: {words}"
    return words[0]


class Load:
    """Streams without a pause while its block runs. Any lost or mixed answer fails the test."""

    def __init__(self, *heads, clients=4, **body):
        self.heads, self.words, self._clients, self._body = list(heads), Counter(), clients, body

    async def __aenter__(self):
        self._is_over = False
        self._tasks = [asyncio.create_task(self._ask(number)) for number in range(self._clients)]
        await until(lambda: self.words or any(task.done() for task in self._tasks))
        return self

    async def __aexit__(self, *exception):
        self._is_over = True
        await asyncio.gather(*self._tasks)

    async def _ask(self, number):
        for _ in range(5000):
            if self._is_over:
                return
            head = self.heads[number % len(self.heads)]
            self.words[await word_from(head, 40 if number else 4, **self._body)] += 1


async def stop_gently(load, head):
    """As a load balancer would: it sends the head no more, and then the head drains."""
    load.heads.remove(head)
    before = load.words.total()
    await until(lambda: load.words.total() > before)
    head.process.terminate()
    assert await head.process.exit_status() == 0


async def command(cluster, head, *arguments, status=0):
    process = await cluster.finish("omni-head", *arguments, "--url", head.url)
    assert process.returncode == status, process.log
    return process.log


def rollout_of(head, name="test"):
    listed = head.call("/admin/pipelines")[1].get("pipelines", [])
    return next((each["rollout"] for each in listed if each["name"] == name), None) or {}
