"""The class that every engine extends, built in or not."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

from omni_pipeline.config.spec import Recovery
from omni_replica.stage.request import Request


class Stage:
    """One step of a pipeline. Define `run` or `run_batch`.

    The constructor loads the model. It is given the stage's `engine_args` as keywords, with `model`
    and `revision` if the pipeline sets them; these are checked against its signature first.

    An output is text, an Audio, an Image, a Video, a Chunk, a Progress, or an item: any other value that
    msgpack can hold, with NumPy arrays and torch tensors in it. The next stage has those in `request.items`.
    """

    recovery: Recovery = "restart"
    """What to do if a replica is lost after the stage has begun to answer.

    restart: run again, but only if nothing has read the output yet.
    replay: run again, and let the runner drop what is repeated. Output must follow from input and seed.
    continue: run again, and emit only what comes after `request.committed`.
    """

    streams_input = False
    """Start on the first chunk from an earlier stage, and read the rest from `request.stream()`."""

    reads_audio_in_parts = False
    """Read audio from `request.audio_parts()`, and so take recordings of any length in level memory."""

    pausable = True
    """While a listener is about to run out of sound, `run` is not asked for other requests' next output.

    Set it to False if the work goes on regardless, as it does in a server that the stage only calls.
    """

    honours: Collection[str] = ()
    """The sampling parameters that the stage supports.

    A request with one that no stage supports is refused.
    """

    voices: Collection[str] = ()
    """The names that `params.voice` may have. `/v1/audio/voices` lists them, and no upload can take one."""

    max_batch_size = 8
    max_batch_wait_ms = 5.0

    revision: str | None = None
    """Identifies the loaded weights. A request never resumes on a replica with another revision."""

    exposes: Collection[str] = ()
    """The methods that `collective_rpc` may call."""

    unsupported: Mapping[str, str] = MappingProxyType({})
    """Control methods that the class has but this instance cannot carry out, each with the reason."""

    @classmethod
    def other_arguments(cls) -> Collection[str] | None:
        """The names that the constructor accepts in `**kwargs`, or None to accept any."""
        return None

    def run(self, request: Request) -> Any:
        """Returns one output or yields many. Plain methods run in threads, async ones in one event loop.

        Raise InvalidRequest to blame the caller. Any exception fails this request only.
        """
        raise NotImplementedError

    def run_batch(self, requests: list[Request]) -> Any:
        """Returns or yields lists with an entry per request: its output, None, or an exception to fail it.

        If it raises before any output, each request is run again alone. Later, the whole batch fails.
        """
        raise NotImplementedError

    def warm_up(self) -> Any:
        """Runs once, before the replica takes requests. It may be async."""

    def close(self) -> Any:
        """Runs once, after the replica has drained. It may be async."""

    def check_health(self) -> Any:
        """Runs every second. While it raises, the replica is down; EngineDead makes it exit."""

    # Control. Each may be async. One that is not defined is reported as unsupported.

    def sleep(self, level: int) -> Any:
        """Frees the device's memory, keeping a copy of the weights at level 1. No request is running."""
        raise NotImplementedError

    def wake_up(self, tags: list[str] | None) -> Any:
        """Restores "weights", "kv_cache", or with None all that is still asleep."""
        raise NotImplementedError

    def add_lora(self, name: str, path: str) -> Any:
        """Loads an adapter that requests can name in `params.lora`. It replaces one of the same name."""
        raise NotImplementedError

    def remove_lora(self, name: str) -> Any:
        raise NotImplementedError

    def reset_prefix_cache(self) -> Any:
        raise NotImplementedError

    def reset_mm_cache(self) -> Any:
        raise NotImplementedError

    def start_profile(self) -> Any:
        raise NotImplementedError

    def stop_profile(self) -> Any:
        """Returns the paths of the trace files."""
        raise NotImplementedError

    def describe(self) -> Any:
        """Returns a dict about the model, with the fields of `omni_head.ModelConfig`."""
        raise NotImplementedError

    def collective_rpc(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Called only for a method that is listed in `exposes`."""
        return getattr(self, method)(*args, **kwargs)


def defines(stage: Stage, method: str) -> bool:
    return getattr(type(stage), method) is not getattr(Stage, method)
