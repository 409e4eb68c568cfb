"""The graph, the timeline and the drain buttons."""

import itertools
import re

import pytest
from playwright.async_api import expect

from omni_head.cli.explain import _ENDINGS, _WAITS
from omni_head.telemetry import measures
from tests.browser.fleet_view import card, row, send
from tests.browser.pipelines import stage
from tests.cluster import until

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def edges(page):
    paths = page.locator(".edges [data-to]")
    return set(await paths.evaluate_all("all => all.map(({dataset}) => `${dataset.from} ${dataset.to}`)"))


async def test_the_graph_marks_the_bottleneck_while_it_lasts(page, studio):
    await page.goto(studio.url)
    await expect(page.locator(".stage h3")).to_have_text(["listen", "paint", "think", "speak"])
    await expect(page.locator("#health")).to_have_text("ready")
    assert await edges(page) == {"listen think", "think speak"}

    streams = [send(studio, f"load-{number}", "one @load") for number in range(5)]
    await expect(card(page, "think").locator(".load")).to_have_text("2 of 2 slots3 queued")
    await expect(card(page, "think").locator(".share")).to_have_text("2/2")
    await expect(page.locator("[data-bottleneck] h3")).to_have_text("think")
    await expect(page.locator("#summary")).to_contain_text("think is the bottleneck")

    studio.release("@load")
    assert [await stream.whole() for stream in streams] == ["one @load "] * 5
    await expect(page.locator("[data-bottleneck]")).to_have_count(0)


async def test_a_failover_is_shown_and_the_last_replica_is_drained_once_confirmed(page, cluster):
    head = await cluster.by_hand(stage("Echoes", "think"))
    await page.goto(head.url)
    stream = send(head, "survivor", "before @go")
    await until(lambda: stream.text)
    victim = head.busiest()
    head.processes.pop(victim["pid"]).kill()
    await expect(row(page, "survivor").locator(".badge")).to_have_text("failed over")
    await expect(row(page, "survivor").locator(".run")).to_have_count(2)
    await expect(row(page, "survivor").locator(".break")).to_have_attribute("title", re.compile(victim["id"]))
    await expect(card(page, "think")).to_contain_text("1 failover · 1 eviction")
    await expect(page.get_by_label(f"Drain {victim['id']}")).to_be_disabled()

    (other,) = head.replicas()
    await row(page, "survivor").click()
    story = page.get_by_role("dialog", name="survivor")
    await expect(story).to_contain_text(f"lost {victim['id']}")
    await expect(story).to_contain_text(f"started on {other['id']} (attempt 2)")
    (cluster.folder / "@go").touch()
    await expect(story).to_contain_text(f"finished on {other['id']}")
    await expect(story.get_by_role("row", name="attempts")).to_have_text("attempts2")
    await page.keyboard.press("Escape")

    # More requests than the list holds do not push it out.
    for each in [send(head, "usual") for _ in range(60)]:
        await each
    await page.mouse.move(0, 0)
    await expect(page.locator(".request .id")).to_have_text(["survivor", *["usual"] * 50])
    await page.get_by_label("Failed or moved").check()
    await expect(page.locator(".request .id")).to_have_text(["survivor"])

    button, question = page.get_by_role("button", name=f"Drain {other['id']}"), page.locator("#drain")
    await button.click()
    await expect(question).to_contain_text("No other replica of think is up")
    await question.get_by_text("Cancel").click()
    await expect(button).to_be_focused()
    assert not [url for url in page.urls if url.endswith("/drain")]
    await button.click()
    await question.get_by_role("button", name="Drain").click()
    assert await head.processes[other["pid"]].exit_status() == 0
    await expect(page.locator("#summary")).to_have_text("No replica is up for think.")
    await expect(page.locator("#health")).to_have_text("not ready")


async def test_a_long_stream_that_fails_over_after_many_newer_requests_is_pinned(page, cluster):
    head = await cluster.by_hand(stage("Echoes", "think"))
    stream = send(head, "long", "before @go")
    await until(lambda: stream.text)
    victim = head.busiest()
    for each in [send(head, f"failed-{number}", "fail") for number in range(3)]:
        await each
    for each in [send(head, "usual") for _ in range(50)]:
        await each
    head.processes.pop(victim["pid"]).kill()
    await page.goto(head.url)
    await expect(page.locator(".request .id").first).to_have_text("long")
    await expect(row(page, "long").locator(".badge")).to_have_text("failed over")
    (cluster.folder / "@go").touch()
    assert await stream.whole() == "before @go "


async def test_a_frozen_row_is_not_shown_as_live_once_it_gets_no_updates(page, studio):
    stream = send(studio, "outrun", "one @outrun")
    await page.goto(studio.url)
    await row(page, "outrun").hover()
    for each in [send(studio, "usual") for _ in range(50)]:
        await each
    studio.release("@outrun")
    await stream
    await expect(row(page, "outrun").locator(".badge")).to_have_text("was live")


async def test_updates_leave_the_focus_the_selection_and_the_rows_alone(page, studio):
    for request_id in ("older", "newer"):
        await send(studio, request_id)
    await page.goto(studio.url)
    await expect(row(page, "newer")).to_be_visible()
    await page.get_by_label("All", exact=True).focus()
    await page.keyboard.press("Tab")
    await expect(page.locator(".request").first).to_be_focused()
    await row(page, "newer").focus()
    await page.keyboard.press("ArrowDown")
    await card(page, "think").locator(".engine").evaluate("node => getSelection().selectAllChildren(node)")

    stream = send(studio, "newest", "one @update")
    await expect(card(page, "think").locator(".share")).to_have_text("1/2")
    await expect(page.locator("#held")).to_be_visible()
    await expect(row(page, "newest")).to_have_count(0)
    await expect(row(page, "older")).to_be_focused()
    assert await page.evaluate("getSelection().toString().trim()") == "stages.py:Echoes"

    await page.keyboard.press("Tab")
    await expect(row(page, "newest")).to_be_visible()
    studio.release("@update")
    await stream


async def test_a_double_click_on_a_request_leaves_its_story_open(page, studio):
    await send(studio, "twice")
    await page.goto(studio.url)
    await row(page, "twice").dblclick(position={"x": 20, "y": 10})  # Beside the dialog that opens.
    await expect(page.get_by_role("dialog", name="twice")).to_be_visible()


async def test_a_large_branching_fleet_fits_a_desktop_and_a_phone(page, studio):
    fleet = studio.call("/admin/fleet")[1]
    model, replica = fleet["stages"][0], fleet["stages"][0]["replicas"][0]
    inputs = {"a": [], "b": ["a"], "c": ["a"], "constructor": ["a", "b", "c"]}
    counts = {"a": 1, "b": 100, "c": 0, "constructor": 2}
    fleet["stages"] = [
        model
        | {
            "name": name,
            "pool": f"studio/{name}",
            "inputs": inputs[name],
            "replicas": [replica | {"id": f"{name}-{n}"} for n in range(count)],
        }
        for name, count in counts.items()
    ]
    step = fleet["pipelines"][0]["steps"][0]
    fleet["pipelines"][0]["steps"] = [
        step | {key: stage[key] for key in ("name", "pool", "inputs")} for stage in fleet["stages"]
    ]
    await page.route("**/admin/fleet", lambda route: route.fulfill(json=fleet))
    await page.goto(studio.url)
    await expect(card(page, "b")).to_contain_text("100 up")
    await expect(card(page, "c")).to_contain_text("No replica")
    assert await edges(page) == {f"{source} {name}" for name in inputs for source in inputs[name]}

    for width, axis, length in ((1360, "x", "width"), (360, "y", "height")):
        await page.set_viewport_size({"width": width, "height": 800})
        boxes = [await card(page, name).bounding_box() for name in ("a", "b", "constructor")]
        assert all(one[axis] + one[length] < other[axis] for one, other in itertools.pairwise(boxes))
        assert boxes[1]["height"] < 500
        assert await page.evaluate("document.documentElement.scrollWidth") <= width

    await card(page, "b").locator(".tile").last.click()
    await expect(page.get_by_label("Drain b-99")).to_be_focused()
    page.expected_failures.append("404")
    await page.keyboard.press("Enter")
    await page.locator("#drain-confirm").click()
    await expect(page.locator("#drain-error")).to_have_text('Not drained: there is no replica "b-99"')


async def test_polls_do_not_overlap_and_stop_in_a_hidden_tab(page, studio):
    held = []
    await page.clock.install()
    await page.route("**/admin/fleet", lambda route: held.append(route))
    await page.add_init_script(
        """Object.defineProperty(document, "hidden", { value: false, writable: true });
        AbortSignal.timeout = () => null;
        const real = fetch;
        window.polls = 0;
        window.fetch = (url, ...rest) => ((polls += url === "admin/fleet"), real(url, ...rest));"""
    )

    async def polls_in_a_minute(is_hidden):
        change = (
            "hidden => { document.hidden = hidden; document.dispatchEvent(new Event('visibilitychange')) }"
        )
        await page.evaluate(change, is_hidden)
        await page.clock.run_for(60_000)
        return await page.evaluate("polls")

    await page.goto(studio.url)
    assert await polls_in_a_minute(is_hidden=False) == 1
    assert await polls_in_a_minute(is_hidden=True) == 1
    await (await until(lambda: held))[0].continue_()
    await expect(page.locator("#health")).to_have_text("ready")
    assert await polls_in_a_minute(is_hidden=True) == 1
    assert await polls_in_a_minute(is_hidden=False) == 2


async def test_the_page_uses_the_same_labels_as_the_commands(page, studio):
    await page.goto(studio.url)
    words = await page.evaluate(
        """import("./page/labels.js").then(({ WAITS, ENDINGS, MEASURES }) =>
            [WAITS, ENDINGS, MEASURES.map((each) => each.slice(0, 2))])"""
    )
    assert words == [
        _WAITS,
        _ENDINGS,
        [[each.field, each.label] for each in measures.OF_A_STAGE],
    ]
