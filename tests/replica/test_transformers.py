import asyncio
import threading
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoTokenizer

from omni_pipeline import InvalidRequest, Message, Prompt, SamplingParams
from omni_replica import Request
from omni_replica.engines.transformers import Transformers
from omni_replica.engines.transformers.generator import Generator
from omni_replica.toolkit.detokenizer import Detokenizer, check_prompt_length
from omni_replica.toolkit.sampler import Draw, sample_tokens
from omni_wire import messages as wire
from tests.cluster import until
from tests.replica.driver import Driver
from tests.replica.tiny import ARCHITECTURES, save_language_model

PROMPTS = ["a", "a much longer prompt than the others", "héllo", "middling one"]


@pytest.fixture(scope="module", params=["cpu", pytest.param("auto", id="cuda", marks=pytest.mark.gpu)])
def device(request, one_torch_thread):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def llama(folder, device):
    stage = Transformers(folder, device=device)
    assert stage.model.device.type == ("cpu" if device == "cpu" else "cuda")
    return stage


def batch_sizes(stage):
    sizes = []
    stage.model.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
    return sizes


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_requests_that_join_and_leave_a_running_batch_equal_generate(tmp_path, architecture, device):
    stage = Transformers(save_language_model(tmp_path, architecture), device=device)
    sizes, driver = batch_sizes(stage), Driver(stage)
    running = driver.start("first", max_tokens=1000, ignore_eos=True)
    await until(lambda: running.chunks)
    attempts = [driver.start(prompt, temperature=0, max_tokens=10 + len(prompt)) for prompt in PROMPTS]
    outputs = [await attempt.output() for attempt in attempts]
    running.order(wire.Abort(0))
    assert (max(sizes) > 2) == (architecture != "lfm2")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)], device=stage.model.device)
        expected = stage.model.generate(ids, do_sample=False, max_new_tokens=10 + len(prompt))[
            0, ids.shape[1] :
        ]
        assert list(output.token_ids) == expected.tolist()
        assert output.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert len({output.token_ids[:5] for output in outputs}) == len(PROMPTS)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_a_request_that_is_not_read_leaves_the_batch_and_goes_on_unchanged(
    tmp_path, architecture, device
):
    stage = Transformers(save_language_model(tmp_path, architecture), device=device)

    def answer(prompt, count):
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        return stage.run(Request(Prompt(text=prompt), params))

    expected = [chunk async for chunk in answer("paused", 60)]
    paused, other = answer("paused", 60), answer("a longer prompt than that", 80)
    first, _ = await asyncio.gather(anext(paused), anext(other))
    assert len([chunk async for chunk in other]) == 79
    await until(lambda: stage._generator._paused)
    (sequence,) = stage._generator._paused
    assert sequence.outputs.qsize() < 20
    assert [first, *[chunk async for chunk in paused]] == expected


async def test_a_seed_gives_the_same_draws_alone_and_batched(llama):
    driver, params = Driver(llama), {"temperature": 1.5, "top_p": 0.95, "top_k": 50, "max_tokens": 40}
    alone = [await driver.start("same", seed=seed, **params).output() for seed in range(4)]
    sizes = batch_sizes(llama)
    together = await asyncio.gather(
        *(driver.start("same", seed=seed, **params).output() for seed in range(4))
    )
    assert max(sizes) > 1
    assert together == alone
    assert len(set(alone)) == 4


@pytest.mark.parametrize("temperature", [0, 1.5])
async def test_resuming_at_any_token_gives_the_same_text_stop_and_usage(llama, temperature):
    driver, params = Driver(llama), {"temperature": temperature, "max_tokens": 40, "ignore_eos": True}
    unstopped = (await driver.start("cut", **params).output()).text
    whole = driver.start("cut", stop=unstopped[25:29], **params)
    expected, ending = await whole.output(), await whole.ending()
    assert (expected.text, ending.finish_reason) == (unstopped[:25], "stop")
    assert (
        sum(not chunk.text for chunk in whole.chunks) > 4
    )  # Held back: half characters, and the stop string.
    for cut in range(1, len(whole.chunks) + 1):
        resumed = driver.start("cut", committed=whole.chunks[:cut], stop=unstopped[25:29], **params)
        done = await resumed.ending()
        usage = replace(done.usage, cached_tokens=ending.usage.cached_tokens)
        assert replace(done, usage=usage, queued_s=ending.queued_s) == ending
        assert resumed.chunks == whole.chunks[cut:]


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt2"])
async def test_a_prompt_is_computed_only_from_where_it_leaves_the_one_before(tmp_path, architecture):
    folder = save_language_model(tmp_path, architecture)
    cached, plain = (Transformers(folder, device="cpu", prefix_cache=each) for each in (True, False))
    widths = []
    cached.model.get_input_embeddings().register_forward_hook(
        lambda _, given, __: widths.append(given[0].shape[1])
    )
    for prompt, computed in [
        ("a shared start, one", 19),
        ("a shared start, two", 3),
        ("a shared", 1),
        ("no", 2),
    ]:
        widths.clear()
        params = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
        ours, theirs = [await Driver(stage).start(prompt, **params).output() for stage in (cached, plain)]
        assert (ours, widths[0]) == (theirs, computed)


async def test_waiting_prompts_start_in_the_order_of_their_rank(llama):
    generator, started, may_go_on = Generator(llama.model, None), [], threading.Event()

    def note(_, given):
        started.append(int(given[0][0, 0]))
        may_go_on.wait()

    def start(token, deadline=None, priority=0):
        request = Request(Prompt())
        request.playback_deadline, request.priority = deadline, priority
        return asyncio.ensure_future(anext(generator.generate([token], 1, request)))

    with llama.model.get_input_embeddings().register_forward_pre_hook(note):
        first = start(0)
        await until(lambda: started)
        rest = [start(4), start(3, priority=1), start(2, deadline=20), start(1, deadline=10), start(5)]
        await asyncio.sleep(0)
        may_go_on.set()
        await asyncio.gather(first, *rest)
    assert started == [0, 1, 2, 3, 4, 5]


async def test_an_aborted_request_leaves_the_batch(llama):
    driver = Driver(llama)
    endless = driver.start("x", max_tokens=90_000, ignore_eos=True)
    await until(lambda: endless.chunks)
    endless.order(wire.Abort(0))
    await endless.ending()
    sizes = batch_sizes(llama)
    await driver.start("x", max_tokens=5, ignore_eos=True).output()
    assert set(sizes) == {1}


@pytest.mark.parametrize(
    ("prompt", "params", "param"),
    [
        (Prompt(text=""), {}, "prompt"),
        (Prompt(token_ids=(999,)), {}, "prompt"),
        (Prompt(messages=(Message("user", "no template"),)), {}, "messages"),
        (Prompt(text="x"), {"max_tokens": 100_000}, "max_tokens"),
    ],
)
async def test_what_the_model_cannot_take_is_the_callers_fault(llama, prompt, params, param):
    failed = await Driver(llama).start(prompt, **params).ending()
    assert (failed.callers_fault, failed.param) == (True, param)


async def test_a_template_that_fails_on_a_plain_chat_does_not_stop_the_model_from_loading(folder):
    stage = Transformers(folder, device="cpu", chat_template="{% for tool in tools %}{% endfor %}")
    await stage.warm_up()
    assert len((await Driver(stage).start("x", max_tokens=2, ignore_eos=True).output()).token_ids) == 2


def test_characters_split_across_tokens_come_out_whole(folder):
    tokenizer, text = AutoTokenizer.from_pretrained(folder), "é 你好 🌍!"
    answer = Detokenizer(
        tokenizer, SamplingParams(), follows=tokenizer.encode("déjà 你好你好"), max_tokens=99, ends=()
    )
    assert [piece for token in tokenizer.encode(text) if (piece := answer.push(token))] == list(text)


@pytest.mark.parametrize(
    ("params", "shares"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.9}, [0.526, 0.316, 0.158, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution_that_the_parameters_describe(params, shares):
    logits, order = torch.tensor([0.15, 0.5, 0.05, 0.3]).log(), [1, 3, 0, 2]
    draws = [Draw(SamplingParams(**params), 1, position) for position in range(3000)]
    counts = Counter(sample_tokens(logits.expand(3000, -1), draws).tolist())
    assert [counts[token] / 3000 for token in order] == pytest.approx(shares, abs=0.025)
    assert all(counts[token] == 0 for token, share in zip(order, shares, strict=True) if share == 0)


def test_a_prompt_far_past_the_context_is_refused_before_most_of_it_is_counted(folder):
    tokenizer = Mock(wraps=AutoTokenizer.from_pretrained(folder))
    with pytest.raises(InvalidRequest, match="far longer than 8192 tokens"):
        check_prompt_length(tokenizer, "語" * 800_000, 8192)
    assert sum(len(call.args[0]) for call in tokenizer.encode.call_args_list) < 50_000
    check_prompt_length(Mock(encode=str.split), "incomprehensibilities " * 8192, 8192)


async def test_a_cached_prompt_is_reused_only_for_the_tenant_that_sent_it(folder):
    stage, lengths = Transformers(folder, device="cpu"), []
    stage.model.get_input_embeddings().register_forward_hook(
        lambda _, given, __: lengths.append(given[0].shape[1])
    )
    for salt in "aab":
        request = Request(Prompt(token_ids=(5, 6, 7, 8)), SamplingParams(max_tokens=1))
        request.cache_salt = salt
        assert [chunk async for chunk in stage.run(request)]
    assert lengths == [4, 1, 4]
