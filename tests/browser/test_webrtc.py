"""The recipe in docs/webrtc.md, in Chromium, on a page of another origin. All of it goes over loopback."""

import json
import shutil
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Site

from omni_pipeline.config.sources import SPOKEN_QUESTION
from tests.calls.client import validate
from tests.calls.stages import cascade
from tests.calls.webrtc_stages import SPEAKER
from tests.cluster import PATIENCE_S, until
from tests.docs.manual import block

pytestmark = pytest.mark.asyncio(loop_scope="session")

_FLAGS = (
    "--use-fake-device-for-media-stream",
    "--allow-loopback-in-peer-connection",  # For a machine that has no other interface.
    "--disable-features=WebRtcHideLocalIpsWithMdns",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
)
# Chromium's fake microphone would play its file at once, and could finish before the call is connected.
_SPEAK_ON_REQUEST = """
const getUserMedia = MediaDevices.prototype.getUserMedia;
MediaDevices.prototype.getUserMedia = async function (constraints) {
    await getUserMedia.call(this, constraints);
    const context = new AudioContext();
    const microphone = context.createMediaStreamDestination();
    window.speak = async () => {
        const buffer = await context.decodeAudioData(await (await fetch("/question.wav")).arrayBuffer());
        const source = new AudioBufferSourceNode(context, { buffer });
        source.connect(microphone);
        source.start();
    };
    return microphone.stream;
};
"""
_START = """async ([url, secret]) => {
    window.seen = [];
    window.current = await call(url, secret, (event) => seen.push(event));
    return current.location;
}"""
_ENERGY = """async () => {
    const reports = [...(await current.peer.getStats()).values()];
    return reports.find((each) => each.type === "inbound-rtp").totalAudioEnergy;
}"""


async def test_a_page_of_another_origin_holds_a_call_with_a_client_secret(browser, cluster):
    env = {"OMNI_API_KEY": "sk-test"}
    head = await cluster.head(cluster.pipeline(*cascade()[:2], SPEAKER), up=3, env=env)
    backend = block("webrtc", "client_secrets").text.replace("http://127.0.0.1:8000", head.url)
    secret = (await cluster.finish(sys.executable, "-c", backend, env=env)).log.strip()

    async def index(_):
        script = block("webrtc", "RTCPeerConnection").text
        return web.Response(text=f"<script>{script}</script>", content_type="text/html")

    app = web.Application()
    app.router.add_get("/", index)
    app.router.add_static("/", SPOKEN_QUESTION.parent)
    chromium = await browser.browser_type.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
    async with chromium, Site(app, host="127.0.0.1") as site:
        page = await chromium.new_page(permissions=["microphone"])
        page.set_default_timeout(PATIENCE_S * 1000)
        await page.add_init_script(_SPEAK_ON_REQUEST)
        await page.goto(str(site.make_url("/")))

        async def first(kind):
            found = await page.wait_for_function("kind => seen.find((each) => each.type === kind)", arg=kind)
            return await found.json_value()

        location = await page.evaluate(_START, [head.url, secret])
        assert location == f"/v1/realtime/calls/{(await first('session.created'))['session']['id']}"
        await page.evaluate("speak()")
        (answer,) = (await first("response.done"))["response"]["output"]
        system, (role, words) = json.loads(answer["content"][0]["transcript"])
        assert (system, role, words[:2]) == (["system", "Be brief."], "user", "s0")
        await first("output_audio_buffer.stopped")
        assert await page.evaluate(_ENERGY) > 0.001

        assert "error" not in [validate(event)["type"] for event in await page.evaluate("seen")]
        await page.evaluate("current.peer.close()")
        await until(lambda: head.metric("calls") == 0, patience_s=20)  # Sooner than a vanished caller's.
        refused = "url => call(url, 'ek_wrong').catch((error) => error.message)"
        assert "is wrong" in await page.evaluate(refused, head.url)
