"""The kinds of background job that a head serves over HTTP."""

from omni_head.background.values import Kind
from omni_head.http.openai import videos
from omni_head.http.openai.responses import storage
from omni_head.http.openai.responses.renderer import ResponseRenderer

KINDS: dict[str, Kind] = {storage.KIND: ResponseRenderer.of_job, videos.KIND: videos.VideoRenderer}
