"""Keeps a head's tenants current.

Of the heads that share a port, only the first reads the file, and the others copy its tenants. So a head
that is restarted after a bad edit has the same tenants as the rest.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import msgspec

from omni_head.http.auth import Auth
from omni_head.http.siblings import Siblings
from omni_head.tenants.accounts import usage_log
from omni_head.tenants.file import Roster, parse_roster
from omni_head.tenants.registry import Tenants
from omni_head.tenants.watcher import POLL_S, Watcher
from omni_pipeline.errors import Unavailable


@asynccontextmanager
async def keeping_tenants(siblings: Siblings, auth: Auth) -> AsyncIterator[None]:
    """Enter it before the head takes requests. Raises PipelineError if the file is wrong."""
    if auth.tenants_file is None:
        yield
        return
    tenants = siblings.head.tenants
    usage_log.setLevel(logging.INFO)  # No --log-level may lose a bill.
    siblings.handlers["tenants.readings"] = lambda: msgspec.to_builtins(tenants.readings())
    if siblings.index == 0:
        parse = partial(
            parse_roster, name=auth.tenants_file, api_keys=auth.api_keys, admin_keys=auth.admin_keys
        )
        await (watcher := Watcher(auth.tenants_file, parse, tenants)).load()
        siblings.handlers["tenants.news"] = partial(_news, tenants)
        task = asyncio.create_task(watcher.keep_watching())
    else:
        await _copy_from_first_head(siblings)
        task = asyncio.create_task(_keep_copying(siblings))
    try:
        yield
    finally:
        task.cancel()
        await tenants.close()


def _news(tenants: Tenants, known_revision: int) -> tuple[int, Roster | None, str | None]:
    roster = None if known_revision == tenants.revision else tenants.roster
    return tenants.revision, roster, tenants.file_error


async def _copy_from_first_head(siblings: Siblings) -> None:
    tenants = siblings.head.tenants
    news = await siblings.ask_first("tenants.news", tenants.revision)
    revision, roster, tenants.file_error = msgspec.convert(news, tuple[int, Roster | None, str | None])
    if roster:
        tenants.apply(roster, revision)


async def _keep_copying(siblings: Siblings) -> None:
    while True:
        await asyncio.sleep(POLL_S)
        with suppress(Unavailable):
            await _copy_from_first_head(siblings)
