"""Reads and checks a tenants file. No error quotes a value from it, since any of them might be a key."""

import difflib
import hashlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from omni_head.tenants.tenant import DEFAULT, Tenant
from omni_pipeline.config.document import read_yaml
from omni_pipeline.config.fields import MakeError, check_fields
from omni_pipeline.config.spec import KeyPath
from omni_pipeline.errors import PipelineError

MAX_FILE_BYTES = 1 << 20
_LABEL_CHARS = 3
_Limit = Annotated[int, Meta(ge=1, le=10**15)] | None
_FIELDS: dict[str, Any] = {
    "name": str,
    "keys": list[Any],
    "key_sha256": list[Any],
    "weight": Annotated[float, Meta(ge=0.001, le=1_000_000)],
    "max_concurrency": _Limit,
    "requests_per_minute": _Limit,
    "tokens_per_minute": _Limit,
    "models": frozenset[str],
}
_TOP_FIELDS = {"tenants": list[Any]}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
_SHA256 = re.compile(r"[0-9A-Fa-f]{64}")
_KEY = re.compile(r"[!-~]+")
_SAFE_TO_SHOW = re.compile(rf"""(?:[^'"]|'(?:\\?[^']|<[a-z ]+>)'|"(?:tenants|{"|".join(_FIELDS)})")*""")


class Roster(msgspec.Struct, frozen=True):
    """What a tenants file says."""

    tenants: dict[str, Tenant] = {}
    owners: dict[str, str] = {}
    """The name of the tenant that has each key, by the key's digest."""
    labels: dict[str, list[str]] = {}
    """The digests that have each label."""

    def __repr__(self) -> str:
        return f"<{len(self.tenants)} tenants>"


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def label_of(digest: str) -> str:
    """Names a key in its client secrets. It is too short to confirm a guess at the key."""
    return hashlib.sha256(digest.encode()).hexdigest()[:_LABEL_CHARS]


def read_file(path: str) -> bytes:
    """Blocks. It opens the path anew, and so follows a rename or a changed link."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise PipelineError(f"{path}: it is not a regular file")
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PipelineError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise PipelineError(f"{path}: over {MAX_FILE_BYTES >> 20} MiB, so not a tenants file")
    return content


def parse_roster(
    content: bytes, name: str, api_keys: Collection[str] = (), admin_keys: Collection[str] = ()
) -> Roster:
    """`api_keys` belong to the tenant "default". A PipelineError says where the first mistake is."""
    data, places = _read_document(content, name)

    def errors_in(*outer: str | int) -> MakeError:
        def make_error(inner: KeyPath, problem: str) -> PipelineError:
            path = (*outer, *inner)
            place = next((places[path[:n]] for n in range(len(path), 0, -1) if path[:n] in places), name)
            return PipelineError(f"{place}: {problem}")

        return make_error

    if (entries := _check_fields(data, _TOP_FIELDS, errors_in()).get("tenants")) is None:
        raise PipelineError(f'{name}: missing key "tenants"')
    roster = Roster({}, dict.fromkeys(map(digest_of, api_keys), DEFAULT.name))
    admin_digests = set(map(digest_of, admin_keys))
    for index, entry in enumerate(entries):
        _add_tenant(roster, entry, admin_digests, errors_in("tenants", index))
    if api_keys:
        roster.tenants.setdefault(DEFAULT.name, DEFAULT)
    for digest in roster.owners:
        roster.labels.setdefault(label_of(digest), []).append(digest)
    return roster


def _read_document(content: bytes, name: str) -> tuple[Any, dict[KeyPath, str]]:
    """YAML's errors may quote the text, so the message ends before anything but a field or a character."""
    try:
        return read_yaml(content, name)
    except PipelineError as error:
        problem = str(error).removeprefix(name).replace("the pipeline", "the tenants")
        safe = _SAFE_TO_SHOW.match(problem)
        assert safe is not None
        raise PipelineError(name + safe[0] + ("" if safe[0] == problem else "[not shown]")) from None


def _check_fields(data: object, types: dict[str, Any], make_error: MakeError) -> dict[str, Any]:
    for key in data if isinstance(data, dict) else ():
        if key not in types:
            nearest = difflib.get_close_matches(str(key)[:64].lower(), types, n=1)
            advice = f'did you mean "{nearest[0]}"?' if nearest else f"known: {', '.join(types)}"
            raise make_error((str(key),), f"unknown key ({advice})")
    return check_fields(data, types, lambda path, problem: make_error(path, problem.partition(", got ")[0]))


def _add_tenant(roster: Roster, entry: object, admin_digests: Collection[str], make_error: MakeError) -> None:
    fields = _check_fields(entry, _FIELDS, make_error)
    if (name := fields.get("name")) is None:
        raise make_error((), 'missing key "name"')
    if not _NAME.fullmatch(name):
        problem = 'name: expected up to 64 ASCII letters, digits and "_.@-", beginning with a letter or digit'
        raise make_error(("name",), problem)
    if name in roster.tenants:
        raise make_error(("name",), "another tenant has this name")
    if name != DEFAULT.name and not fields.keys() & {"keys", "key_sha256"}:
        raise make_error((), 'missing key "keys" or "key_sha256"; to let nobody in, write "keys: []"')
    for field, to_digest in (("keys", _digest_of_key), ("key_sha256", _checked_digest)):
        for index, value in enumerate(fields.pop(field, ())):
            try:
                digest = to_digest(value)
                if digest in admin_digests:
                    raise ValueError("it is also an --admin-key, so this tenant could stop the fleet")
                if (owner := roster.owners.setdefault(digest, name)) != name:
                    raise ValueError(f'tenant "{owner}" has the same key')
            except ValueError as error:
                raise make_error((field, index), f"{field}: item {index + 1}: {error}") from None
    roster.tenants[name] = Tenant(**fields)


def _digest_of_key(key: object) -> str:
    if not isinstance(key, str):
        raise ValueError("expected text; put the key in quotes")
    if not _KEY.fullmatch(key):
        raise ValueError("a key is printable ASCII with no spaces, and is not empty")
    if key.startswith("${"):
        raise ValueError("variables are not expanded; write the key itself, or use key_sha256")
    return digest_of(key)


def _checked_digest(digest: object) -> str:
    if not (isinstance(digest, str) and _SHA256.fullmatch(digest)):
        raise ValueError("expected text of 64 hexadecimal digits")
    return digest.lower()
