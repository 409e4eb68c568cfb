"""Heads whose store is wrong, away, frozen, locked or full."""

import asyncio
import resource
import sqlite3
from contextlib import closing

import pytest

from omni_head.store.records import Bounds, Record
from omni_head.store.urls import open_store
from omni_pipeline.errors import InvalidRequest, PipelineError, Unavailable
from tests.certificates import Authority
from tests.cluster import free_port, until
from tests.stores import RedisServer
from tests.voices.clients import call, recording, speak, upload
from tests.voices.stages import heard, speech_stages

ROOMY, SMALL = Bounds(100, 1 << 30), Record(1, b"s")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("postgres://me:hunter2@db", "expected memory, sqlite:PATH"),
        ("sqlite:", "path of a file"),
        ("sqlite::memory:", "path of a file"),
        ("sqlite:/no/such/store.db", "no folder /no/such"),
        ("redis://:hunter2/x@127.0.0.1", "%2F"),
        ("redis://me:1#hunter2@127.0.0.1", "%23"),
        ("redis://me:1?hunter2=@127.0.0.1", "%3F"),
        ("redis://:hunter2@127.0.0.1/first", "DATABASE"),
        ("redis://127.0.0.1?password=hunter2", "only rediss:// takes options"),
        ("rediss://:hunter2@127.0.0.1?ssl_ca_certs=/no/ca.pem", "no file /no/ca.pem"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, words):
    with pytest.raises(PipelineError, match=words) as raised:
        open_store(url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("CREATE TABLE mine (x)", "another program's database"),
        (f"CREATE TABLE t (x); PRAGMA application_id = {int.from_bytes(b'omni')}", "a later release"),
    ],
)
async def test_a_database_that_is_not_ours_is_left_alone(tmp_path, script, words):
    with closing(sqlite3.connect(file := tmp_path / "store.db")) as database:
        database.executescript(script)
    before = file.read_bytes()
    async with open_store(f"sqlite:{file}").running() as store:
        with pytest.raises(Unavailable, match=words):
            await store.put("c", "k", SMALL, ROOMY)
    assert file.read_bytes() == before


async def test_sqlite_says_that_it_is_full_and_keeps_what_it_had(tmp_path, monkeypatch):
    def connect_to_a_small_disk(*arguments, connect=sqlite3.connect, **settings):
        database = connect(*arguments, **settings)
        database.execute("PRAGMA max_page_count = 100")
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_to_a_small_disk)
    async with open_store(f"sqlite:{tmp_path}/store.db\n").running() as store:
        await store.put("c", "k", SMALL, ROOMY)
        records = {"a": SMALL, "b": SMALL, "k": Record(1, b"", bytes(1 << 20)), "z": SMALL}
        puts = (store.put("c", key, record, ROOMY) for key, record in records.items())
        assert "is full" in str((await asyncio.gather(*puts, return_exceptions=True))[2])
        assert list(await store.summaries("c")) == ["a", "b", "k", "z"]
        assert await store.get("c", "k") == SMALL
        with pytest.raises(InvalidRequest, match="UTF-8"):
            await store.get("c", "\udcff")


async def speaks_as_uploaded(head, name):
    status, sound = await speak(head, voice=name)
    return status == 200 and "voice_sample" in heard(sound)[0]


async def refusal(head):
    """Why an upload fails, while speech in a built-in voice goes on."""
    uploading = asyncio.create_task(upload(head, "refused", recording(20)))
    for voice in ("ryan", "alloy"):
        assert heard((await speak(head, voice=voice))[1])[1] == "Hello."
    status, body = await uploading
    assert status == 503, body
    return body["error"]["message"]


async def test_heads_share_each_tenants_voices_through_a_lock_a_full_disk_and_a_crash(cluster):
    pipeline, file = cluster.pipeline(*speech_stages()), cluster.folder / "store.db"
    (tenants := cluster.folder / "tenants.yaml").write_text("tenants: [{name: a, keys: [key-of-tenant-a]}]")
    head = await cluster.head(pipeline, "--store", "sqlite:store.db", up=2)
    flags = "--store", f"sqlite:{file}", "--worker-backend", "none"
    other = await cluster.head(pipeline, *flags, coordinator=head.coordinator, up=2)
    assert (await upload(other, "Ann"))[0] == 200
    assert file.stat().st_mode & 0o777 == 0o600
    with closing(sqlite3.connect(file)) as database:
        database.execute("BEGIN EXCLUSIVE")
        assert "is locked by another process" in await refusal(other)
        assert await speaks_as_uploaded(other, "Ann")
    resource.prlimit(other.process.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    assert "cannot be read or written" in await refusal(other)
    assert other.metric("store_failures_total") == 2
    other.process.kill()
    assert (await call(head, "GET", "/v1/audio/voices"))[1]["voices"] == ["ryan", "Vivian", "Ann"]
    assert await speaks_as_uploaded(head, "Ann")

    env, as_a = {"OMNI_API_KEY": "default-key"}, {"Authorization": "Bearer key-of-tenant-a"}
    keyed = await cluster.head(
        pipeline, *flags, "--tenants", tenants, coordinator=head.coordinator, env=env, up=2
    )
    speech = {"input": "Hello.", "response_format": "pcm"}
    assert (await upload(keyed, "Bo", headers=as_a))[0] == 200
    assert (await call(keyed, "GET", "/v1/audio/voices", headers=as_a))[1]["voices"] == [
        "ryan",
        "Vivian",
        "Bo",
    ]
    for voice, status in (("Bo", 200), ("Ann", 400)):
        spoken = await call(keyed, "POST", "/v1/audio/speech", json=speech | {"voice": voice}, headers=as_a)
        assert spoken[0] == status
    assert (await call(keyed, "DELETE", "/v1/audio/voices/Ann", headers=as_a))[0] == 404
    assert not await speaks_as_uploaded(head, "Bo")


@pytest.mark.faults
async def test_a_head_outlasts_a_server_that_is_absent_frozen_full_and_killed(cluster):
    server = RedisServer(cluster)
    head = await cluster.head(cluster.pipeline(*speech_stages()), "--store", server.url, up=2)

    async def is_found(up):
        await until(lambda: head.metric("store_up") == up)

    await is_found(up=False)
    assert "cannot be reached" in await refusal(head)
    await server.start()
    await is_found(up=True)
    assert (await upload(head, "Ann"))[0] == (await upload(head, "Bo"))[0] == 200

    server.freeze()
    status, body = await speak(head, voice="Ann")
    assert status == 503 and "has not answered in 2 s" in body["error"]["message"]
    await is_found(up=False)
    waited_s = head.metric("store_wait_seconds_total")
    assert "has not answered" in await refusal(head)
    assert head.metric("store_wait_seconds_total") - waited_s < 1
    server.thaw()
    await is_found(up=True)

    server.command("CONFIG", "SET", "maxmemory", 1)
    assert "is full" in await refusal(head)
    assert await speaks_as_uploaded(head, "Ann")
    assert (await call(head, "DELETE", "/v1/audio/voices/Bo"))[0] == 200

    server.kill()
    assert "cannot be reached" in await refusal(head)
    await is_found(up=False)
    await server.start()
    await is_found(up=True)
    assert (await call(head, "GET", "/v1/audio/voices"))[1]["voices"] == ["ryan", "Vivian", "Ann"]


@pytest.mark.faults
async def test_tls_and_a_password_are_checked_and_the_password_is_never_logged(cluster, caplog):
    authority, port = Authority(cluster.folder, "store"), free_port()
    tls = "--tls-cert-file", authority.cert, "--tls-key-file", authority.key, "--tls-auth-clients", "no"
    policy = "--maxmemory-policy", "volatile-lru"
    await RedisServer(cluster, "--tls-port", port, *tls, "--requirepass", "hunter/2", *policy).start()
    trust = f"?ssl_ca_certs={authority.ca}"

    async def put(password, options):
        async with open_store(f"rediss://:{password}@127.0.0.1:{port}/3{options}").running() as store:
            return await store.put("c", "k", SMALL, ROOMY)

    assert await put("hunter%2F2", trust)
    with pytest.raises(Unavailable, match="refuses this head's credentials"):
        await put("hunter3", trust)
    with pytest.raises(Unavailable, match="cannot be reached"):
        await put("hunter%2F2", "")
    assert "certificate verify failed" in caplog.text and "set it to noeviction" in caplog.text
    assert f"rediss://127.0.0.1:{port}/3" in caplog.text and "hunter" not in caplog.text
