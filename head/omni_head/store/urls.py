"""Reads `--store`. No message quotes the URL, since it may hold a password."""

import importlib.util
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from omni_head.store.client import StoreClient
from omni_head.store.memory import MemoryStore
from omni_head.store.operations import Backend
from omni_pipeline.errors import PipelineError

MEMORY = "memory"
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_REDIS_FORM = (
    "expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], or the same with rediss://; "
    'in a password, write "/" as %2F, "?" as %3F and "#" as %23'
)


def open_store(url: str) -> StoreClient:
    """Raises PipelineError if the URL is wrong. It does not yet touch the store."""
    url = url.strip()  # One that comes from a file ends in a line break.
    scheme, _, rest = url.partition(":")
    if url == MEMORY:
        return MemoryStore()
    if scheme == "sqlite":
        return StoreClient(_sqlite(rest))
    if scheme in ("redis", "rediss"):
        return StoreClient(_redis(url))
    raise PipelineError("--store: expected memory, sqlite:PATH, redis://HOST or rediss://HOST")


def _sqlite(given: str) -> Backend:
    from omni_head.store.sqlite import SqliteBackend

    path = Path(given).expanduser().absolute()
    if given == ":memory:" or path.is_dir():
        raise PipelineError("--store: sqlite: needs the path of a file, such as sqlite:omnifleet.db")
    if not path.parent.is_dir():
        raise PipelineError(f"--store: there is no folder {path.parent}")
    return SqliteBackend(path)


def _redis(url: str) -> Backend:
    try:
        parts = urlsplit(url)
        database, options = parts.path.strip("/"), dict(parse_qsl(parts.query, strict_parsing=True))
        is_valid = parts.hostname and parts.port != 0 and (database or "0").isdecimal()
    except ValueError:
        is_valid = False
    if not is_valid or parts.fragment or "@" in parts.query:
        raise PipelineError(f"--store: {_REDIS_FORM}")
    for option, file in options.items():
        if option not in _TLS_FILES or parts.scheme != "rediss":
            raise PipelineError(f"--store: only rediss:// takes options, and only {', '.join(_TLS_FILES)}")
        if not Path(file).is_file():
            raise PipelineError(f"--store: {option}: there is no file {file}")
    if not importlib.util.find_spec("redis"):
        raise PipelineError('--store: Valkey and Redis need their client: pip install ".[redis]"')
    from omni_head.store.redis import RedisBackend

    return RedisBackend(url, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")
