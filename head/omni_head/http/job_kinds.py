"""The kinds of background job that a head serves over HTTP."""

from omni_head.background.values import Kind

KINDS: dict[str, Kind] = {}
