"""Several pipelines on one page: a graph for each, a shared pool once, a canary, and a choice of model."""

import pytest
from playwright.async_api import expect

from tests.browser.composer import ask
from tests.browser.pipelines import STUDIO
from tests.cluster import custom

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_each_pipeline_has_its_graph_and_the_playground_follows_the_model(page, cluster):
    listen, think, speak, paint = STUDIO
    think = think | {"pool": "llm"}
    head = await cluster.head(
        cluster.pipeline(think, name="chat", aliases=["gpt-*"]),
        cluster.pipeline(listen, think, speak, name="voice"),
        cluster.pipeline(paint, name="draw"),
        cluster.pipeline(custom("FailsToLoad"), name="broken"),
        up=4,
    )
    changed = cluster.pipeline(paint | {"version": "2"}, name="draw")
    canary = cluster.start("omni-head", "apply", changed, "--canary", 25, "--url", head.url)
    await page.context.grant_permissions(["microphone"])
    await page.goto(head.url)
    chat, voice, draw, broken = (
        page.get_by_role("region", name=f"Pipeline {name}") for name in ("chat", "voice", "draw", "broken")
    )
    await expect(page.locator("#health")).to_contain_text("ready1 pipeline not ready")
    await expect(broken.locator("header .badge")).to_have_text("not ready")
    await expect(voice.locator(".stage h3")).to_have_text(["listen", "think", "speak"])
    await expect(voice.locator(".edges [data-to]")).to_have_count(2)
    await expect(page.locator(".users")).to_have_text(["pool llm, used by chat/think, voice/think"] * 2)
    await expect(chat.locator(".replica")).to_have_count(1)
    await expect(voice.locator(".replica")).to_have_count(2)

    await expect(page.locator("#call")).to_be_hidden()
    await page.get_by_label("Model").select_option("voice")
    await page.get_by_role("radio", name="Speech", exact=True).check()
    await page.get_by_role("button", name="Call", exact=True).click()
    await expect(page.locator("#call-state")).to_have_text(
        "Hearing you"
    )  # `chat`, which is first, cannot hear.
    await page.get_by_role("button", name="Hang up").click()
    await page.get_by_label("Model").select_option("draw")
    await expect((await ask(page, "a cat")).locator("img")).to_be_visible()
    await expect(page.locator(".request .id b").first).to_have_text("draw")

    assert await canary.exit_status() == 0
    await expect(draw.locator(".rollout")).to_contain_text("is a canary, and gets 25% of new requests")
    await expect(draw.locator(".runs")).to_contain_text(["old · ", "new · "])
    await page.set_viewport_size({"width": 380, "height": 800})
    assert await page.evaluate("document.documentElement.scrollWidth") == 380
    assert (await cluster.finish("omni-head", "rollback", "draw", "--url", head.url)).returncode == 0
    await expect(draw.locator(".rollout")).to_contain_text("was reverted: an operator has rolled it back")
