"""Cutting a stream of text, for stages that write or speak it."""

import re
from collections.abc import AsyncIterator, Iterator, Sequence

from omni_pipeline import Chunk
from omni_replica.request import Request

# A full stop ends a sentence only once the space after it has been seen: "3." may yet become "3.14".
_BOUNDARY = re.compile(r"""[.!?…]+["'”’)\]*_]*\s|[。！？]|\n""")  # noqa: RUF001
_NOT_AN_END = re.compile(
    r"(^\s*\d+|\b[A-HJ-Z]|\b(Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|vs|approx|e\.g|i\.e))\.\s\Z",
)
# These may end a sentence too, so the next character decides: "No. 5", but "No. It is not."
_PERHAPS_AN_END = re.compile(r"\b(No|Fig|etc|[ap]\.m|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\. \Z")


class StopFilter:
    """Passes text on, but holds back whatever may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.stopped = False
        self._keep_stop = keep_stop
        self._stops = stops
        self._held = ""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def push(self, text: str) -> str:
        """The text that is now safe to send. Once `stopped`, there is no more."""
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        if found := [(at, at + len(stop)) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[self._keep_stop]]
        for at in range(max(0, len(text) - max(map(len, self._stops)) + 1), len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                text, self._held = text[:at], text[at:]
                break
        return text

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held


class Sentences:
    """Cuts text into sentences. Joined, they are exactly the text, however it arrived."""

    def __init__(self, max_chars: int = 400) -> None:
        self._max_chars = max_chars
        self._held = ""

    def push(self, text: str) -> list[str]:
        self._held += text
        sentences = []
        while end := self._first_end():
            sentences.append(self._held[:end])
            self._held = self._held[end:]
        return sentences

    def finish(self) -> list[str]:
        held, self._held = self._held, ""
        return [held] if held else []

    def _first_end(self) -> int:
        window = self._held[: self._max_chars]
        start = len(window) - len(window.lstrip())  # Blank lines go with the next sentence.
        for boundary in _BOUNDARY.finditer(window, start):
            end = boundary.end()
            if _PERHAPS_AN_END.search(window, 0, end) and re.match(r"[a-z\d]|\Z", window[end:]):
                continue
            if not _NOT_AN_END.search(window, 0, end) or boundary[0].endswith("\n"):
                return end
        if len(window) < self._max_chars:
            return 0
        if start:
            return start
        return window.rfind(", ") + 2 if ", " in window else window.rfind(" ") + 1 or len(window)


class SpokenText:
    """A request's input as the sentences that it has yet to speak. Read it with `for` or `async for`."""

    def __init__(self, request: Request) -> None:
        self._chunks = request.stream(skip=Chunk(text=request.committed.text))
        self._sentences = Sentences()

    def __iter__(self) -> Iterator[str]:
        for chunk in self._chunks:
            yield from self._sentences.push(chunk.text)
        yield from self._sentences.finish()

    async def __aiter__(self) -> AsyncIterator[str]:
        async for chunk in self._chunks:
            for sentence in self._sentences.push(chunk.text):
                yield sentence
        for sentence in self._sentences.finish():
            yield sentence


def has_words(text: str) -> bool:
    return any(character.isalnum() for character in text)
