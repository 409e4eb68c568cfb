"""What a caller asks of a pipeline."""

import msgspec

from omni_pipeline.chunk import Audio


class Message(msgspec.Struct, frozen=True, array_like=True, gc=False):
    role: str
    content: str


class Prompt(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Raw `text`, raw `token_ids`, or a conversation in `messages`; `audio` belongs to its last turn."""

    text: str = ""
    token_ids: tuple[int, ...] = ()
    messages: tuple[Message, ...] = ()
    audio: Audio | None = None

    @property
    def size(self) -> int:
        """Roughly the bytes that it takes."""
        text = len(self.text) + sum([len(message.content) for message in self.messages])
        return text + 8 * len(self.token_ids) + (len(self.audio.pcm) if self.audio else 0)

    @property
    def latest_text(self) -> str:
        """The raw text, or what was typed in the conversation's last turn."""
        return self.messages[-1].content if self.messages else self.text
