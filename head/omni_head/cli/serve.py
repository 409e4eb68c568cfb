"""omni-head serve"""

import asyncio
import logging
import os
import signal
from contextlib import AsyncExitStack
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import click

from omni_coordinator.server import DEFAULT_PORT
from omni_head.calls.settings import DEFAULT_TURN_MODEL, CallSettings
from omni_head.calls.webrtc.ice_servers import check_ice_servers
from omni_head.cli import options
from omni_head.cli.apply import parse_share
from omni_head.cli.extra_heads import ExtraHeads, HeadSettings
from omni_head.deployment import Deployment, Settings, deploy
from omni_head.head import Head
from omni_head.http.auth import Auth
from omni_head.http.server import serve_http
from omni_head.http.siblings import Siblings
from omni_head.rollout.values import RolloutOptions
from omni_head.store.urls import MEMORY
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.errors import PipelineError
from omni_runtime import command
from omni_runtime.security.credentials import is_loopback
from omni_runtime.security.options import tls_options
from omni_runtime.security.tls import Tls

log = logging.getLogger(__name__)


@click.command()
@options.pipelines_argument
@command.option("--host", default="127.0.0.1", help="Address for HTTP.")
@command.option("--port", type=command.PORT, default=8000, help="HTTP port.")
@command.option(
    "--api-server-count",
    type=click.IntRange(1, 256),
    default=1,
    metavar="N",
    help="How many heads share that port. Each uses one core at most.",
)
@command.option("--api-key", "api_keys", multiple=True, metavar="KEY", help="A key for /v1. May be repeated.")
@command.option(
    "--tenants",
    "tenants_file",
    metavar="FILE",
    help="Named keys for /v1, with their shares and limits. It is read again when it changes.",
)
@command.option(
    "--admin-key",
    "admin_keys",
    multiple=True,
    metavar="KEY",
    help="A key for /admin, which otherwise answers only on loopback. May be repeated.",
)
@tls_options(
    "tls",
    *("--tls-cert", "--tls-key", "--tls-client-ca"),
    cert_help="Serve HTTPS with this certificate.",
    ca_help="Let in only clients with a certificate from this authority.",
)
@command.option(
    "--coordinator-port", type=command.PORT, default=DEFAULT_PORT, help="The embedded coordinator's port."
)
@command.option(
    "--store",
    default=MEMORY,
    metavar="URL",
    help="Where responses, calls and voices are kept: memory, sqlite:PATH, redis://HOST or rediss://HOST.",
)
@command.option(
    "--apply",
    "applies",
    is_flag=True,
    help="Roll these pipelines out, if the fleet was last given others. Without it, those stay.",
)
@command.option(
    "--apply-trial", type=click.FloatRange(0, 1e7), metavar="SECONDS", help="With --apply: apply's --trial."
)
@command.option(
    "--apply-timeout",
    type=click.FloatRange(0, 1e7, min_open=True),
    metavar="SECONDS",
    help="With --apply: apply's --timeout.",
)
@command.option(
    "--apply-canary", callback=parse_share, metavar="PERCENT", help="With --apply: apply's --canary."
)
@options.lb_policy_option
@command.stage_overrides_option
@command.option(
    "--drain-grace",
    type=click.FloatRange(0),
    default=25,
    metavar="SECONDS",
    help="How long running requests may take to finish after SIGTERM.",
)
@command.option(
    "--turn-model",
    default=DEFAULT_TURN_MODEL,
    metavar="MODEL",
    help="The end-of-turn model for calls with semantic_vad: a name on the hub, a folder or an ONNX file.",
)
@command.option(
    "--ice-server",
    "ice_servers",
    multiple=True,
    metavar="URL",
    help="A STUN or TURN server for WebRTC calls. May be repeated.",
)
@command.option("--webrtc-host", metavar="HOST", help="Address for WebRTC's UDP, if it differs from --host.")
@options.settings_options
@command.reports_errors
def serve(
    sources: tuple[str, ...],
    host: str,
    port: int,
    api_server_count: int,
    api_keys: tuple[str, ...],
    tenants_file: str | None,
    admin_keys: tuple[str, ...],
    tls: Tls,
    applies: bool,
    apply_trial: float | None,
    apply_timeout: float | None,
    apply_canary: float | None,
    lb_policy: str | None,
    stage_overrides: str | None,
    drain_grace: float,
    turn_model: str,
    ice_servers: tuple[str, ...],
    webrtc_host: str | None,
    settings: Settings,
) -> None:
    """Serve each PIPELINE over an OpenAI-compatible HTTP API."""
    settings.logs.start("head")
    pipelines = options.read_pipelines(sources, stage_overrides, lb_policy)
    for variable in ("OMNI_API_KEY", "OMNI_ADMIN_KEY", "OMNI_TENANTS"):
        if not os.environ.get(variable, "unset").strip():  # click would treat an empty value as no key.
            raise PipelineError(f"{variable} is empty; unset it if there is to be no key")
    if not os.environ.get("OMNI_STORE", "unset").strip():
        raise PipelineError("OMNI_STORE is empty; unset it to use the memory store")
    check_ice_servers(ice_servers)
    auth = Auth(api_keys, admin_keys, tls, tenants_file)
    calls = CallSettings(turn_model, ice_servers, webrtc_host or host)
    rollout = _rollout_options(applies, trial_s=apply_trial, timeout_s=apply_timeout, canary=apply_canary)
    settings = replace(settings, takes_added_pipelines=True, applies_at_start=rollout)
    options.run_loop(_serve(pipelines, settings, host, port, auth, calls, api_server_count, drain_grace))


def _rollout_options(applies: bool, **flags: Any) -> RolloutOptions | None:
    given = {name: value for name, value in flags.items() if value is not None}
    if given and not applies:
        raise PipelineError("--apply-trial, --apply-timeout and --apply-canary need --apply")
    return RolloutOptions(**given) if applies else None


async def _serve(
    pipelines: list[Pipeline],
    settings: Settings,
    host: str,
    port: int,
    auth: Auth,
    calls: CallSettings,
    count: int,
    drain_grace: float,
) -> None:
    signals = command.stop_signals()
    async with deploy(pipelines, settings) as deployment, AsyncExitStack() as stack:
        head, siblings = deployment.head, Siblings(deployment)
        if count > 1:
            folder = stack.enter_context(TemporaryDirectory(prefix="omnifleet-"))
            siblings = Siblings(deployment, 0, count, folder)
            await stack.enter_async_context(siblings.answering())
            if deployment.scaler:
                deployment.scaler.gather_needs = siblings.gather_needs
        port = await stack.enter_async_context(serve_http(siblings, host, port, auth, calls))
        head_settings = HeadSettings(
            pipelines=pipelines,
            coordinators=head.coordinators.addresses,
            credentials=settings.credentials,
            host=host,
            port=port,
            auth=auth,
            calls=calls,
            drain_grace_s=drain_grace,
            logs=settings.logs,
            telemetry=settings.telemetry,
            store=settings.store,
            folder=siblings.folder,
            count=count,
        )
        others = ExtraHeads(head_settings)
        stack.push_async_callback(others.stop)
        options.favour_the_event_loop()
        url = f"{'https' if auth.tls else 'http'}://{command.join_address(host, port)}"
        names = ", ".join(f'"{each.name}"' for each in pipelines)
        log.info("serving %s on %s%s", names, url, f" with {count} heads" if count > 1 else "")
        log.info("replicas join with --coordinator %s", head.coordinators)
        if not (auth.needs_key or auth.tls.ca or is_loopback(host)):
            log.warning("there is no --api-key, so whoever reaches %s may use the models", url)
        if await options.unless_signalled(_keep_serving(deployment, others, url), signals) is signal.SIGTERM:
            await options.unless_signalled(_drain(head, others, drain_grace), signals)


async def _keep_serving(deployment: Deployment, others: ExtraHeads, url: str) -> None:
    await others.start()
    await deployment.start_replicas()
    head = deployment.head
    await head.until(lambda: (head.is_ready and not deployment.is_connecting) or not head.fleet.lost_stages)
    missing = f" (no replica of {', '.join(head.fleet.lost_stages)} is up)" if head.fleet.lost_stages else ""
    log.info("ready: %s/v1%s", url, missing)
    await asyncio.Future()


async def _drain(head: Head, others: ExtraHeads, grace_s: float) -> None:
    log.info("draining %d requests, for up to %g s", head.request_count, grace_s)
    await asyncio.gather(head.drain(grace_s), others.drain(grace_s))
