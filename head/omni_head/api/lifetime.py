"""The base class of Omni and AsyncOmni, which starts and stops their head."""

import asyncio
import logging
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, get_args

from omni_head.api.background import CLOSE_TIMEOUT_S, BackgroundHead
from omni_head.api.client import Client
from omni_head.deployment import Settings, WorkerBackend
from omni_head.telemetry.lines import stats_log
from omni_head.telemetry.recorder import Telemetry
from omni_pipeline import PipelineError
from omni_pipeline.config.loader import parse_overrides
from omni_pipeline.config.spec import Pipeline, StageSpec
from omni_pipeline.errors import Unavailable, unknown
from omni_runtime.command import is_address
from omni_runtime.logs import Logs, TextFormatter
from omni_runtime.pipelines import load_pipeline
from omni_runtime.security.credentials import (
    SECOND_SECRET_VARIABLE,
    SECRET_VARIABLE,
    Credentials,
    check_secret,
    read_credentials,
)
from omni_runtime.security.tls import Tls

Source = str | os.PathLike[str]


class Lifetime:
    def __init__(
        self,
        pipeline: Source | None = None,
        *,
        model: Source | None = None,
        stage_overrides: Mapping[Any, Mapping[str, Any]] | str | None = None,
        coordinator: str | Sequence[str] | None = None,
        worker_backend: WorkerBackend | None = None,
        ray_address: str | None = None,
        cluster_secret: str | None = None,
        second_cluster_secret: str | None = None,
        init_timeout: float = 600,
        log_stats: bool = False,
        otlp_traces_endpoint: str | None = None,
        **engine_keywords: Any,
    ) -> None:
        """`pipeline`, or `model`, is a pipeline file, a bundled name, or a model id or folder.

        It starts local replicas, unless a `coordinator` is given. Other keywords are stage keys or
        `engine_args`, for the only stage or else for those that run a language model.
        """
        if (source := pipeline or model) is None or (pipeline and model):
            raise PipelineError("give a pipeline or a model, and only one of them")
        self._pipeline = _load(os.fspath(source), stage_overrides, engine_keywords)
        credentials = _credentials(cluster_secret, second_cluster_secret)
        settings = _settings(coordinator, worker_backend, ray_address, credentials, init_timeout)
        settings = replace(settings, telemetry=Telemetry(bool(log_stats), otlp_traces_endpoint))
        if log_stats and not stats_log.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(TextFormatter())
            stats_log.addHandler(handler)
        self._background = BackgroundHead(self._pipeline, settings)
        weakref.finalize(self, self._background.close).atexit = False
        self._after_init()

    @property
    def stages(self) -> list[str]:
        """The stages' names. An output's `stage_id` is an index into this list."""
        return [stage.name for stage in self._pipeline.stages]

    @property
    def errored(self) -> bool:
        """True after a failed start, once closed, or while a stage without `autoscale` has no replica up."""
        ready = self._background.ready
        if self._background.is_closing or not ready.done():
            return self._background.is_closing
        return ready.exception() is not None or bool(ready.result().head.fleet.lost_stages)

    def __enter__(self) -> Self:
        self._wait_for_start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._background.close().result(CLOSE_TIMEOUT_S)

    async def __aenter__(self) -> Self:
        try:
            await self._started()
        except BaseException:
            self._background.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.wait_for(asyncio.wrap_future(self._background.close()), CLOSE_TIMEOUT_S)

    def _after_init(self) -> None:
        """A hook for subclasses, called at the end of the constructor."""

    def _wait_for_start(self) -> Client:
        try:
            return self._open(self._background.ready.result())
        except KeyboardInterrupt:
            self._background.close()
            raise

    async def _started(self) -> Client:
        ready = self._background.ready
        return self._open(ready.result() if ready.done() else await asyncio.wrap_future(ready))

    def _open(self, client: Client) -> Client:
        if self._background.is_closing:
            raise Unavailable(f"this {type(self).__name__} is closed")
        return client


def _load(source: str, given: Mapping[Any, Any] | str | None, keywords: dict[str, Any]) -> Pipeline:
    overrides = (
        parse_overrides(given) if isinstance(given, str) else {str(k): v for k, v in (given or {}).items()}
    )
    changes = {key: value for key, value in keywords.items() if key in StageSpec.__struct_fields__}
    if arguments := {key: value for key, value in keywords.items() if key not in changes}:
        changes["engine_args"] = changes.get("engine_args", {}) | arguments
    return load_pipeline(source, overrides, overrides_name="stage_overrides", keywords=changes)


def _settings(
    coordinator: str | Sequence[str] | None,
    backend: WorkerBackend | None,
    ray_address: str | None,
    credentials: Credentials,
    init_timeout: float,
) -> Settings:
    listed = coordinator.split(",") if isinstance(coordinator, str) else coordinator or ()
    coordinators = [address.strip() for address in listed]
    for address in coordinators:
        if not is_address(address):
            raise PipelineError(f'coordinator: expected HOST:PORT, got "{address}"')
    backend = backend or ("ray" if ray_address else "none" if coordinators else "process")
    if backend not in get_args(WorkerBackend):
        raise PipelineError(unknown("worker_backend", backend, get_args(WorkerBackend)))
    if backend == "none" and not coordinators:
        raise PipelineError('worker_backend="none" needs a coordinator')
    if not (isinstance(init_timeout, int | float) and init_timeout > 0):
        raise PipelineError(f"init_timeout: expected a number of seconds, got {init_timeout!r}")
    return Settings(backend, ray_address, coordinators, credentials, init_timeout, Logs("warning"))


def _credentials(secret: str | None, second_secret: str | None) -> Credentials:
    """TLS files, and the secrets if neither is given, come from the same variables as for the CLI."""
    tls = Tls(*(os.environ.get(f"OMNI_GRPC_TLS_{part}") or None for part in ("CERT", "KEY", "CA")))
    if secret is None and second_secret is None:
        first, second = (os.environ.get(f"{name}_FILE") for name in (SECRET_VARIABLE, SECOND_SECRET_VARIABLE))
        return read_credentials(first, tls, second_secret_file=second)
    if secret is None:
        raise PipelineError("second_cluster_secret needs cluster_secret too")
    if tls:
        tls.context(is_server=False)
    if second_secret is not None:
        second_secret = check_secret(second_secret, "second_cluster_secret")
    return Credentials(check_secret(secret, "cluster_secret"), grpc_tls=tls, second_secret=second_secret)
