"""The HTTP port, with the right credential, a wrong one and none."""

import asyncio
import re
import socket
from unittest import mock

import openai
import pytest
from aiohttp.test_utils import make_mocked_request

from omni_head.http.auth import Auth, Forbidden
from omni_head.http.routes import ROUTES
from tests.certificates import Authority
from tests.cluster import counting, free_port, synthetic, until

KEYS = {"OMNI_API_KEY": "key-of-callers", "OMNI_ADMIN_KEY": "key-of-operators"}


@pytest.fixture(scope="module")
def locked(module_cluster):
    pipeline = module_cluster.pipeline(synthetic(fail_on="my private"))
    flags = "--api-server-count", 2, "--api-key", "key-of-callers", "--api-key", "next-key-of-callers"
    return asyncio.run(module_cluster.head(pipeline, *flags, env=KEYS, up=1))


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_every_route_but_the_page_and_the_probes_needs_its_own_key(locked):
    unlocked = []
    for method, pattern, _ in ROUTES:
        path = re.sub(r"{.*?}", "x", pattern)
        other = KEYS["OMNI_API_KEY" if path.startswith("/admin") else "OMNI_ADMIN_KEY"]
        shown = (
            {},
            bearer("wrong"),
            bearer(other),
            bearer(""),
            bearer("k\xe9y"),
            {"Authorization": "key-of-callers"},
        )
        needs_key = path.startswith(("/v1", "/admin", "/tokenize", "/detokenize"))
        if needs_key and method != "OPTIONS":  # A browser's preflight has no key.
            assert {locked.call(path, None, method, headers)[0] for headers in shown} == {401}, path
        else:
            unlocked.append(path)
    assert unlocked == ["/v1/realtime/calls", "/", "/page/x", "/health", "/ready", "/metrics"]
    assert [locked.call(path, headers={})[0] for path in ("/health", "/ready")] == [200, 200]
    for disguise in ("/%61dmin/replicas", "/health/../admin/replicas", "//admin/replicas", "/%76%31/models"):
        assert locked.call(disguise, headers={})[0] in (401, 404)


def test_the_openai_client_is_let_in_by_either_key(locked):
    for key in ("key-of-callers", "next-key-of-callers"):
        client = locked.client().with_options(api_key=key)
        assert client.completions.create(model="test", prompt="hi").choices[0].text == counting(16)
    with pytest.raises(openai.AuthenticationError, match="the API key is wrong") as caught:
        locked.client().models.list()
    assert caught.value.code == "invalid_api_key"


def test_a_stranger_is_refused_before_the_body_is_sent(locked):
    with socket.create_connection(("127.0.0.1", locked.port), 30) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 999\r\nExpect: 100-continue\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 401"


async def test_the_commands_take_the_admin_key(locked, cluster):
    right, missing = (
        cluster.start("omni-head", "status", "--url", locked.url, env=env) for env in (KEYS, {})
    )
    assert [await right.exit_status(), await missing.exit_status()] == [0, 1]
    assert "only-" in right.log
    assert "the admin key is missing (--admin-key or OMNI_ADMIN_KEY)" in missing.log


async def test_keys_and_prompts_stay_out_of_the_log(locked):
    failed = await locked.stream(3, "my private question")
    assert "my private" in failed.error["message"]
    with socket.create_connection(("127.0.0.1", locked.port), 30) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nAuthorization : Bearer key-of-callers\r\n\r\n")
        assert b" 400 " in connection.recv(1000)
    await until(lambda: "failed with RuntimeError" in locked.process.log)
    assert "in _misbehave" in locked.process.log
    assert "my private" not in locked.process.log and "key-of" not in locked.process.log


@pytest.mark.parametrize(
    ("peer", "headers", "is_let_in"),
    [
        ("127.0.0.1", {"Host": "127.0.0.1:8000"}, True),
        ("::1", {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, True),
        ("::ffff:127.0.0.1", {"Host": "localhost:8000"}, True),
        ("192.0.2.7", {"Host": "127.0.0.1:8000"}, False),
        ("127.0.0.1", {"Host": "127.0.0.1:8000", "X-Forwarded-For": "192.0.2.7"}, False),
        ("127.0.0.1", {"Host": "127.0.0.1:8000", "Origin": "https://page.example"}, False),
        ("127.0.0.1", {"Host": "127.0.0.1:8000", "Origin": "null"}, False),
        ("127.0.0.1", {"Host": "page.example:8000", "Origin": "http://page.example:8000"}, False),
    ],
)
def test_without_a_key_admin_is_only_for_this_machine(peer, headers, is_let_in):
    transport = mock.Mock(get_extra_info={"peername": (peer, 1234)}.get)
    Auth().check(make_mocked_request("POST", "/v1/completions", headers, transport=transport))
    try:
        Auth().check(make_mocked_request("POST", "/admin/sleep", headers, transport=transport))
    except Forbidden:
        assert not is_let_in
    else:
        assert is_let_in


async def test_an_api_key_does_not_open_admin_to_a_proxys_clients(cluster):
    key = KEYS["OMNI_API_KEY"]
    head = await cluster.head("synthetic", "--worker-backend", "none", env={"OMNI_API_KEY": key})
    assert head.call("/admin/replicas", headers={})[0] == 200
    for shown in ({}, bearer("wrong"), bearer(key)):
        status, answer = head.call("/admin/replicas", headers={"X-Forwarded-For": "192.0.2.7", **shown})
        assert (status, answer["error"]["code"]) == (403, "forbidden")


@pytest.mark.parametrize(
    ("env", "complaint"),
    [({"OMNI_API_KEY": ""}, "is empty"), ({"OMNI_API_KEY": "same", "OMNI_ADMIN_KEY": "same"}, "must differ")],
)
async def test_keys_that_would_lock_nothing_are_refused(cluster, env, complaint):
    process = await cluster.finish("omni-head", "serve", "synthetic", "--port", free_port(), env=env)
    assert process.returncode == 1 and complaint in process.log


async def test_mutual_tls_lets_in_only_a_client_with_a_certificate(cluster):
    ours, theirs, port = Authority(cluster.folder, "ours"), Authority(cluster.folder, "theirs"), free_port()
    tls = "--tls-cert", ours.cert, "--tls-key", ours.key, "--tls-client-ca", ours.ca
    head = cluster.start("omni-head", "serve", "synthetic", "--port", port, "--coordinator-port", 0, *tls)
    await until(lambda: f"ready: https://127.0.0.1:{port}/v1" in head.log)

    def status(*flags, scheme="https"):
        return cluster.start("omni-head", "status", "--url", f"{scheme}://127.0.0.1:{port}", *flags)

    def showing(authority):
        return "--client-cert", authority.cert, "--client-key", authority.key

    tries = {
        status(*showing(ours), "--server-ca", ours.ca): "synthetic-",
        status(*showing(theirs), "--server-ca", ours.ca): "it may need --client-cert",
        status("--server-ca", ours.ca): "it may need --client-cert",
        status(*showing(ours), "--server-ca", theirs.ca): "is not trusted",
        status(scheme="http"): "it may need https://",
    }
    assert [await each.exit_status() for each in tries] == [0, 1, 1, 1, 1]
    for process, expected in tries.items():
        assert expected in process.log
    assert "Traceback" not in head.log
