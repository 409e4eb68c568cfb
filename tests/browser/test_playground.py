"""Typing, speaking and attaching; and text, speech and images as they stream."""

import io
import re

import PIL.Image
import pytest
from playwright.async_api import expect

from omni_pipeline.sources import SPOKEN_QUESTION

pytestmark = pytest.mark.asyncio(loop_scope="session")

# Notes each piece of sound that is played: when it starts, its length, and a sample from its middle.
EAVESDROP = """
const start = AudioBufferSourceNode.prototype.start;
window.played = [];
AudioBufferSourceNode.prototype.start = function (at) {
  played.push([at, this.buffer.duration, this.buffer.getChannelData(0)[this.buffer.length >> 1]]);
  start.call(this, at);
};
"""


async def choose(page, head, answer):
    await page.goto(head.url)
    await page.get_by_role("radio", name=answer, exact=True).check()


async def ask(page, prompt):
    await page.get_by_label("Prompt", exact=True).fill(prompt)
    await page.keyboard.press("Enter")
    return page.locator(".turn").last


async def test_text_streams_and_leads_to_its_story(page, studio):
    await choose(page, studio, "Text")
    turn = await ask(page, "naïve 世界 @text end")
    await expect(turn.locator(".text")).to_have_text("naïve 世界")
    studio.release("@text")
    await expect(turn.locator(".text")).to_have_text("naïve 世界 @text end")
    await expect(turn.locator("footer")).to_have_text(re.compile("think .*first output in .*done in "))
    await turn.get_by_role("button", name="Story").click()
    await expect(page.get_by_role("dialog")).to_contain_text("finished on think-")


async def test_a_request_can_be_stopped_and_errors_are_shown_early_or_late(page, studio):
    await choose(page, studio, "Text")
    turn = await ask(page, "begun @never")
    await expect(turn.locator(".text")).to_have_text("begun")
    await page.get_by_role("button", name="Stop", exact=True).click()
    await expect(turn.locator("footer")).to_contain_text("stopped")
    await studio.idle()

    turn = await ask(page, "half @late fail")
    await expect(turn.locator(".text")).to_have_text("half")
    studio.release("@late")
    await expect(turn.get_by_role("alert")).to_contain_text("half @late fail (stage_failed)")
    await expect(turn.locator(".text")).to_contain_text("half")

    page.expected_failures.append("500")
    turn = await ask(page, "fail early")
    await expect(turn.get_by_role("alert")).to_contain_text("fail early (stage_failed)")


async def test_a_stream_that_ends_early_is_not_taken_for_whole(page, studio):
    event = 'data: {"choices": [{"delta": {"content": "half"}}]}\n\n'
    await page.route("**/v1/chat/completions", lambda route: route.fulfill(body=event))
    await choose(page, studio, "Text")
    turn = await ask(page, "hello")
    await expect(turn.locator(".answer")).to_have_text("halfThe request broke off: the stream ended early")


async def test_speech_plays_while_it_streams_and_again_on_request(page, studio):
    await page.add_init_script(EAVESDROP)
    await choose(page, studio, "Speech")
    turn = await ask(page, "one two three @speech five")
    await expect(turn.locator(".text")).to_have_text("one two three")
    await expect(turn.get_by_label("Stop the sound")).to_be_visible()
    assert await page.evaluate("played.length") > 0
    studio.release("@speech")
    await expect(turn.get_by_label("Play")).to_be_visible()
    await expect(turn.locator(".length")).to_have_text("0.5 s")

    played = await page.evaluate("played.splice(0)")
    assert sum(seconds for _, seconds, _ in played) == pytest.approx(0.5, abs=0.01)
    assert max(played, key=lambda piece: piece[1])[2] == pytest.approx(0.25, abs=0.01)
    await turn.get_by_label("Play").click()
    assert [piece[1:] for piece in await page.evaluate("played")] == [piece[1:] for piece in played]


async def test_a_spoken_question_is_heard_and_answered_aloud(page, studio):
    await choose(page, studio, "Text and speech")
    await page.get_by_role("button", name="Speak", exact=True).click()
    await expect(page.locator("#hint")).to_contain_text("The microphone is blocked")

    await page.context.grant_permissions(["microphone"])
    await page.get_by_role("button", name="Speak", exact=True).click()
    await page.get_by_role("button", name="Discard").click()
    await page.get_by_role("button", name="Speak", exact=True).click()
    await page.get_by_role("button", name=re.compile("Finish · ([2-9]|[1-9][0-9]+) s")).click()
    await expect(page.locator(".turn .text")).to_have_text(["heard a voice"])
    await expect(page.locator(".asked .clip")).to_be_visible()
    await expect(page.locator(".answer .length")).to_have_text("0.3 s")


async def test_an_image_shows_its_progress_and_can_be_edited(page, studio):
    await choose(page, studio, "Image")
    await expect(page.locator("#speak")).to_be_hidden()  # No route leads from speech to an image.
    turn = await ask(page, "a teal @image square")
    await expect(turn.locator(".progress")).to_have_text("step 2 of 4")
    studio.release("@image")
    await expect(turn.get_by_alt_text("a teal @image square")).to_have_js_property("naturalWidth", 48)
    await expect(turn.locator("footer")).to_contain_text("done in")

    PIL.Image.new("RGB", (10, 10)).save(picture := io.BytesIO(), "png")
    file = {"name": "dot.png", "mimeType": "image/png", "buffer": picture.getvalue()}
    await page.locator("#file").set_input_files(file)
    turn = await ask(page, "wider")
    await expect(turn.get_by_alt_text("wider")).to_have_js_property("naturalWidth", 20)


async def test_away_from_localhost_it_says_what_is_missing_and_takes_a_file(page, studio):
    page.expected_failures.append("403")
    await page.goto(f"http://fleet.test:{studio.port}/")
    await expect(page.locator("#fleet .gate")).to_contain_text("start it with --admin-key")
    await page.get_by_role("radio", name="Text", exact=True).check()
    await expect(page.locator("#speak")).to_be_disabled()
    await expect(page.locator("#hint")).to_contain_text("only over HTTPS or on localhost")

    async with page.expect_file_chooser() as chooser:
        await page.get_by_role("button", name="Attach audio").click()
    await (await chooser.value).set_files(SPOKEN_QUESTION)
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator(".turn .text")).to_have_text("heard a voice")
