"""Arrays on their way between stages. These names are for writing a transport."""

from omni_replica.payload.blocks import Block
from omni_replica.payload.channel import Channel
from omni_replica.payload.transports import Transport, Unusable

__all__ = ["Block", "Channel", "Transport", "Unusable"]
