"""Reading a tenants file, and reading it again."""

import asyncio
import hashlib
from functools import partial

import pytest

from omni_head.store.memory import MemoryStore
from omni_head.tenants import watcher
from omni_head.tenants.file import MAX_FILE_BYTES, digest_of, parse_roster, read_file
from omni_head.tenants.registry import Tenants
from omni_head.tenants.tenant import Tenant
from omni_pipeline.errors import PipelineError
from tests.cluster import until

SECRET = "sk-SECRET"
SAMPLE = f"""\
tenants:
  - name: support
    keys: [{SECRET}]
    weight: 2
    max_concurrency: 50
    requests_per_minute: 600
    tokens_per_minute: 100_000
    models: [voice]
  - name: search
    key_sha256: [{hashlib.sha256(b"other").hexdigest().upper()}]
"""


def parse(text):
    return parse_roster(text.encode(), "t.yaml", api_keys=["flag"], admin_keys=["admin"])


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_every_key_finds_its_tenant(encoding, newline):
    roster = parse_roster(SAMPLE.replace("\n", newline).encode(encoding), "t.yaml", api_keys=["flag"])
    assert [roster.tenants[roster.owners[digest_of(key)]] for key in (SECRET, "other", "flag")] == [
        Tenant("support", 2, 50, 600, 100_000, frozenset({"voice"})),
        Tenant("search"),
        Tenant("default"),
    ]


def test_the_tenant_of_the_api_key_may_have_limits():
    roster = parse("tenants: [{name: default, max_concurrency: 3}]")
    assert roster.tenants[roster.owners[digest_of("flag")]].max_concurrency == 3


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("weight: 2", "wieght: 2", ':4: unknown key (did you mean "weight"?)'),
        ("weight: 2", "weight: 0", ":4: weight: expected a number >= 0.001"),
        ("weight: 2", "weight: .nan", ":4: weight: expected a number"),
        ("weight: 2", f"weight: {SECRET}", ":4: weight: expected a number"),
        ("weight: 2", f"{SECRET}: 2", ":4: unknown key (known: name, keys,"),
        ("weight: 2", f"{SECRET}: 2\n    {SECRET}: 2", ":5: key [not shown]"),
        ("weight: 2", "keys: []", ':4: key "keys" is already set at t.yaml:3'),
        ("600", "0", ":6: requests_per_minute: expected a whole number >= 1"),
        ("100_000", "100,000", ":7: tokens_per_minute: expected a whole number"),
        ("[voice]", "", ":8: models: expected a list"),
        ("name: search", "name: support", ":9: another tenant has this name"),
        ("name: search", f"name: a {SECRET}", ":9: name: expected up to 64"),
        ("name: search", "weight: 1", ':9: missing key "name"'),
        (f"    keys: [{SECRET}]\n", "", ':2: missing key "keys" or "key_sha256"'),
        (f"[{SECRET}]", SECRET, ":3: keys: expected a list"),
        (f"[{SECRET}]", f"[{SECRET} 2]", ":3: keys: item 1: a key is printable ASCII"),
        (f"[{SECRET}]", f"[{SECRET}, 1234]", ":3: keys: item 2: expected text; put the key in quotes"),
        (f"[{SECRET}]", f'["${{{SECRET}}}"]', ":3: keys: item 1: variables are not expanded"),
        (f"[{SECRET}]", f"[*{SECRET}]", ":3: not valid YAML: found undefined alias [not shown]"),
        (f"[{SECRET}]", f"[!{SECRET} ]", ":3: not valid YAML"),
        (f"[{SECRET}]", f"[!!float {SECRET}]", ": not valid YAML"),
        (
            f"[{SECRET}]",
            f"[{SECRET}",
            ":4: not valid YAML: while parsing a flow sequence, expected ',' or ']'",
        ),
        (f"[{SECRET}]", "[admin]", ":3: keys: item 1: it is also an --admin-key"),
        (f"[{SECRET}]", "[flag]", ':3: keys: item 1: tenant "default" has the same key'),
        (f"[{SECRET}]", "[other]", ':10: key_sha256: item 1: tenant "support" has the same key'),
        ("keys:", "key_sha256:", ":3: key_sha256: item 1: expected text of 64 hexadecimal digits"),
        ("  - name: search", f"  - {SECRET}\n  - name: search", ":9: expected a mapping"),
        ("  - name: search", "\t- name: search", ":9: not valid YAML"),
        (SAMPLE, SECRET, ": expected a mapping"),
        (SAMPLE, "{}", ': missing key "tenants"'),
        (SAMPLE, "", ": it is empty"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named_with_its_line_and_no_key(old, new, problem):
    with pytest.raises(PipelineError) as raised:
        parse(SAMPLE.replace(old, new))
    assert str(raised.value).startswith(f"t.yaml{problem}")
    assert "secret" not in str(raised.value).lower()


def test_only_a_small_regular_file_is_read(tmp_path):
    (tmp_path / "large").write_bytes(bytes(MAX_FILE_BYTES + 1))
    for name, problem in [("large", "over 1 MiB"), (".", "not a regular file"), ("none", "No such file")]:
        with pytest.raises(PipelineError, match=problem):
            read_file(str(tmp_path / name))


async def test_it_follows_edits_renames_and_swapped_links_and_outlasts_a_missing_file(tmp_path, monkeypatch):
    def mount(name):
        """As the kubelet updates a Secret's volume."""
        (tmp_path / name).mkdir()
        (tmp_path / name / "t.yaml").write_text(SAMPLE.replace("search", name))
        (tmp_path / "..next").symlink_to(name)
        (tmp_path / "..next").replace(tmp_path / "..data")

    monkeypatch.setattr(watcher, "POLL_S", 0.01)
    mount("first")
    (path := tmp_path / "t.yaml").symlink_to("..data/t.yaml")
    tenants = Tenants(MemoryStore, list, lambda _: None)
    await (reader := watcher.Watcher(str(path), partial(parse_roster, name="t"), tenants)).load()
    watching = asyncio.create_task(reader.keep_watching())
    assert tenants.owner_of("other").name == "first"
    mount("second")
    await until(lambda: tenants.named("second"))
    (tmp_path / "swap").write_text(SAMPLE.replace("search", "renamed"))
    (tmp_path / "swap").replace(path)
    await until(lambda: tenants.named("renamed"))
    path.unlink()
    assert "No such file" in await until(lambda: tenants.file_error)
    assert tenants.owner_of("other").name == "renamed"
    path.write_text("tenants: []")
    await until(lambda: not tenants.file_error)
    assert tenants.owner_of("other") is None
    watching.cancel()
