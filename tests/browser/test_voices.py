"""The list of voices in the playground."""

import pytest
from playwright.async_api import expect

from tests.browser.composer import ask, choose
from tests.browser.pipelines import STUDIO
from tests.browser.test_call import allow_microphone, call, record_events
from tests.cluster import until
from tests.voices.stages import reader

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_the_chosen_voice_speaks_in_the_playground_and_in_a_call(page, cluster):
    head = await cluster.head(cluster.pipeline(*STUDIO[:2], reader()), up=3)
    await allow_microphone(page)
    events, picker = record_events(page), page.get_by_label("Voice", exact=True)
    await choose(page, head, "Text and speech")
    await expect(picker.locator("option")).to_have_text(["Default voice", "anna", "ben"])
    await picker.select_option("ben")
    async with page.expect_response("**/chat/completions") as chat:
        await ask(page, "hello")
    response = await chat.value
    assert (response.status, response.request.post_data_json["audio"]) == (200, {"voice": "ben"})

    await page.get_by_role("radio", name="Text", exact=True).check()
    await expect(picker).to_be_hidden()
    await expect(await ask(page, "written")).to_contain_text("first output")

    await page.get_by_role("radio", name="Text and speech").check()
    await call(page)
    await expect(picker).to_be_disabled()
    (updated,) = await until(lambda: events("session.updated"))
    assert updated["session"]["audio"]["output"]["voice"] == "ben"


async def test_there_is_no_list_without_a_choice(page, studio):
    async with page.expect_response("**/audio/voices?*"):
        await choose(page, studio, "Text and speech")
    await expect(await ask(page, "hello")).to_contain_text("first output")
    await expect(page.get_by_label("Voice", exact=True)).to_be_hidden()
