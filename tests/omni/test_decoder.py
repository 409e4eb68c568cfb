"""The toolkit's BatchDecoder, on a tiny model with Qwen3's layers."""

import asyncio
from contextlib import aclosing

import pytest
import torch
import transformers

from omni_pipeline import Prompt, SamplingParams
from omni_replica import Request
from omni_replica.toolkit import Additions, BatchDecoder, Sequence, page_forecast
from omni_replica.toolkit.scheduler import MAX_BACKLOG

PAGE_GIB = 2 * 2 * 256 * 2 * 16 * 4 / 2**30
SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
}


class Script:
    """A decoder that records the name of each prefill, and the names in each step."""

    def __init__(self, pages=8, device="cpu", model=None, **options):
        torch.manual_seed(0)
        self.model = model or transformers.Qwen3VLTextModel(transformers.Qwen3VLTextConfig(**SIZES))
        self.model.to(device).requires_grad_(False)
        self.score = torch.nn.Linear(32, 100, device=device)
        self.decoder = decoder = BatchDecoder(
            self.model, torch.nn.Identity(), self.score, (pages + 1) * PAGE_GIB, True, **options
        )
        self.prefills, self.steps = [], []
        prefill, step = decoder._prefill, decoder._step
        decoder._prefill = lambda all: (
            self.prefills.append("".join(s.request.id for s in all)) or prefill(all)
        )
        decoder._step = lambda all: self.steps.append("".join(s.request.id for s in all)) or step(all)

    def start(self, name, limit, deadline=None, priority=0, prompt=(1, 2, 3)):
        request = Request(Prompt(text=name), id=name)
        request.playback_deadline, request.priority = deadline, priority
        sequence = Sequence(SamplingParams(temperature=0), 0, [], limit, frozenset(), request=request)
        embedded = self.model.embed_tokens.weight[list(prompt)]
        return self.decoder.generate(sequence, embedded, torch.arange(len(prompt)).expand(3, -1))


async def tokens_of(steps):
    return [step.token async for step in steps if step]


async def first_of(steps):
    while not (step := await anext(steps)):  # On a busy machine, it may first say that it waits.
        pass
    return step


def dense():
    return transformers.Qwen3VLTextModel(transformers.Qwen3VLTextConfig(**SIZES))


def with_experts(chosen=2):
    experts = {"num_experts": 4, "num_experts_per_tok": chosen, "moe_intermediate_size": 16}
    return transformers.Qwen3VLMoeTextModel(transformers.Qwen3VLMoeTextConfig(**SIZES, **experts))


@pytest.mark.parametrize(
    ("build", "device"),
    [(dense, "cpu"), (with_experts, "cpu"), pytest.param(dense, "cuda", marks=pytest.mark.gpu)],
)
async def test_it_decodes_as_the_models_own_layers_do_also_across_a_page(build, device):
    torch.manual_seed(0)
    script, prompts = Script(device=device, model=build()), [[n % 97 for n in range(250)], [5], [7, 8]]
    answers = await asyncio.gather(*(tokens_of(script.start("a", 12, prompt=each)) for each in prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        states = script.model(torch.tensor([prompt + answer[:-1]], device=device)).last_hidden_state
        assert script.score(states[0, -12:]).argmax(-1).tolist() == answer
    assert len({token for answer in answers for token in answer}) > 6


async def test_sequences_start_by_deadline_then_priority_then_age():
    script = Script(pages=1)
    asks = [("d", None, 0), ("e", None, 0), ("c", None, 1), ("b", 9, 5), ("a", 8, 0)]
    await asyncio.gather(*(tokens_of(script.start(name, 3, *rank)) for name, *rank in asks))
    assert "".join(script.prefills) == "abcde"


async def test_a_request_with_no_listener_starts_after_at_most_seven_listeners():
    script = Script(pages=1)
    listeners = [script.start("L", 2, deadline=1) for _ in range(9)]
    await asyncio.gather(*map(tokens_of, [script.start("u", 2), *listeners]))
    assert "".join(script.prefills) == "LLLLLLLuLL"


async def test_a_full_batch_goes_by_deadline_and_gives_other_work_one_step_in_eight():
    script = Script(max_batch=1)
    asks = [("u", 3, None), ("b", 6, 2), ("a", 12, 1)]
    await asyncio.gather(*(tokens_of(script.start(*ask)) for ask in asks))
    assert "".join(script.steps) == "aa" + "aaaaaaau" + "aabbbbbu"


async def test_a_sequence_that_is_not_read_is_left_out_until_it_is():
    script = Script()
    async with aclosing(script.start("a", 30)) as unread:
        first = await first_of(unread)
        alone = await tokens_of(script.start("b", 30))
        assert "".join(script.steps).count("a") == MAX_BACKLOG
        assert [first.token, *await tokens_of(unread)] == alone


async def test_a_sequence_that_is_given_up_frees_its_pages_for_one_that_waits():
    script = Script(pages=1)
    first = script.start("a", 200)
    await first_of(first)
    second = asyncio.create_task(tokens_of(script.start("b", 5)))
    await asyncio.sleep(0)
    await first.aclose()
    assert len(await second) == 5 and script.steps.count("a") < 199


async def test_a_prefill_that_fails_ends_only_its_own_request():
    script = Script(pages=1)
    sequence = Sequence(SamplingParams(), 0, [], 3, frozenset(), request=Request(Prompt(text="x")))
    too_wide = script.decoder.generate(sequence, torch.ones(2, 33), torch.zeros(3, 2, dtype=torch.long))
    answers = await asyncio.gather(
        tokens_of(too_wide), tokens_of(script.start("b", 3)), return_exceptions=True
    )
    assert isinstance(answers[0], RuntimeError) and len(answers[1]) == 3


async def test_a_prompt_that_fails_a_shared_prefill_ends_only_its_own_request():
    script = Script()
    sequence = Sequence(SamplingParams(), 0, [], 3, frozenset(), request=Request(Prompt(text="x"), id="x"))
    too_wide = script.decoder.generate(sequence, torch.ones(2, 33), None)
    answers = await asyncio.gather(
        tokens_of(too_wide), tokens_of(script.start("b", 3)), return_exceptions=True
    )
    assert script.prefills == ["xb", "x", "b"]
    assert isinstance(answers[0], RuntimeError) and len(answers[1]) == 3


@pytest.mark.parametrize("length", [250, 1274])
@pytest.mark.parametrize("is_conditioned", [False, True])
async def test_a_sequence_that_loses_its_pages_goes_on_with_the_same_tokens_and_states(
    is_conditioned, length, monkeypatch
):
    monkeypatch.setattr(page_forecast, "_LOW_LIMIT", 0)
    script, conditions = Script(pages=2 * (length // 256 + 1)), torch.randn(12, 32)

    async def steps(name):
        conditioning, request = conditions.__getitem__, Request(Prompt(text=name), id=name)
        sequence = Sequence(SamplingParams(), 0, [], 12, frozenset(), request=request)
        sequence.conditioning = conditioning if is_conditioned else None
        prompt = script.model.embed_tokens.weight[torch.arange(length) % 97]
        return [step async for step in script.decoder.generate(sequence, prompt, None) if step]

    kept, restarted = await asyncio.gather(steps("a"), steps("b"))
    assert "".join(script.prefills) == "abb" and len({step.token for step in kept}) > 6
    for one, other in zip(kept, restarted, strict=True):
        assert one.token == other.token
        torch.testing.assert_close(one.states, other.states, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("repeats", [1, 350])
@pytest.mark.parametrize("layer", [0, 1, 2])
async def test_it_adds_vectors_after_the_first_layers_and_returns_a_chosen_layers_states(layer, repeats):
    script = Script(pages=20, state_layer=layer)
    prompt, is_visual = torch.randn(6 * repeats, 32), torch.tensor([0, 1, 1, 0, 1, 0] * repeats).bool()
    additions = Additions(is_visual.nonzero()[:, 0], list(3 * torch.randn(2, 3 * repeats, 32)))

    async def steps(given):
        sequence = Sequence(SamplingParams(), 0, [], 2, frozenset(), request=Request(Prompt(text="x")))
        return [step async for step in script.decoder.generate(sequence, prompt, None, given) if step]

    deepstack = {"visual_pos_masks": is_visual[None], "deepstack_visual_embeds": additions.vectors}
    answers = await asyncio.gather(steps(None), steps(additions))
    for (first, second), options in zip(answers, ({}, deepstack), strict=True):
        expected = script.model(inputs_embeds=prompt[None], output_hidden_states=True, **options)
        torch.testing.assert_close(first.states, expected.hidden_states[layer][0], atol=1e-4, rtol=1e-4)
        assert not len(second.states)


def record_shared_passes(script):
    """Returns the names of those that start, and of those that step, in each pass that does both."""
    passes, both = [], script.decoder._prefill_and_step

    def recorded(batch, running):
        if running:
            passes.append(tuple("".join(each.request.id for each in part) for part in (batch, running)))
        return both(batch, running)

    script.decoder._prefill_and_step = recorded
    return passes


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", torch.float32, 1e-4), pytest.param("cuda", torch.bfloat16, 0.05, marks=pytest.mark.gpu)],
)
async def test_a_mixture_of_experts_steps_in_the_same_pass_as_a_prefill(device, dtype, tolerance):
    torch.manual_seed(0)
    model = with_experts(chosen=4).to(dtype)  # All of them, so that rounding cannot tip the choice.
    script = Script(device=device, model=model, max_batch=4)
    script.score.to(dtype)
    await script.decoder.thread.run(script.decoder.warm_up, False)
    passes, prompts = record_shared_passes(script), {"a": long_prompt(256), "b": [5, 6, 7], "c": [9, 8]}
    streams = {name: script.start(name, 12, prompt=prompt) for name, prompt in prompts.items()}

    async def steps_of(name):
        return [step async for step in streams[name] if step]

    first = await first_of(streams["a"])
    a, b, c = await asyncio.gather(*map(steps_of, "abc"))
    assert passes == [("bc", "a")]
    for prompt, steps in zip(prompts.values(), ([first, *a], b, c), strict=True):
        tokens = torch.tensor(prompt + [step.token for step in steps[:-1]], device=device)
        expected = script.model(tokens[None]).last_hidden_state[0]
        expected[len(prompt) :] += script.model.embed_tokens(tokens[len(prompt) :])
        states = torch.cat([step.states.to(device) for step in steps])
        errors = (states - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        assert errors[-13:].max() < tolerance


async def test_a_prompt_that_fails_beside_a_step_changes_nothing_for_the_running_sequence():
    torch.manual_seed(0)
    script = Script(model=with_experts())
    alone, passes = await tokens_of(script.start("a", 12)), record_shared_passes(script)
    first = await first_of(running := script.start("a", 12))
    sequence = Sequence(SamplingParams(), 0, [], 3, frozenset(), request=Request(Prompt(text="x"), id="x"))
    too_wide = script.decoder.generate(sequence, torch.ones(2, 33), None)
    rest, error = await asyncio.gather(tokens_of(running), tokens_of(too_wide), return_exceptions=True)
    assert passes == [("x", "a")] and isinstance(error, RuntimeError)
    assert [first.token, *rest] == alone


def long_prompt(length):
    return [n * n % 97 for n in range(length)]


def record_chunks(script, after=lambda: None):
    """Each chunk of a long prompt appears among the steps, as a dot."""
    runner, chunk = script.decoder._runner, script.decoder._runner.prefill_chunk
    runner.prefill_chunk = lambda *given: (chunk(*given), script.steps.append("."), after())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_steps_and_short_prompts_run_between_the_chunks_of_a_long_prompt(device):
    script, prompt = Script(pages=16, device=device), long_prompt(3073)
    record_chunks(script)
    answer, _ = await asyncio.gather(
        tokens_of(script.start("L", 8, prompt=prompt)), tokens_of(script.start("s", 3))
    )
    assert "".join(script.steps) == "..s.s." + "L" * 7 and script.prefills == ["s", "L"]
    states = script.model(torch.tensor([prompt + answer[:-1]], device=device)).last_hidden_state
    assert script.score(states[0, -8:]).argmax(-1).tolist() == answer


async def test_a_long_prompt_that_is_given_up_runs_no_more_chunks_and_frees_its_pages():
    script, loop = Script(pages=13), asyncio.get_running_loop()
    long = asyncio.create_task(tokens_of(script.start("L", 2, prompt=long_prompt(3100))))
    record_chunks(script, lambda: loop.call_soon_threadsafe(long.cancel))
    await asyncio.sleep(0)
    assert len(await tokens_of(script.start("s", 3))) == 3
    assert long.cancelled() and script.steps.count(".") < 3 and len(script.decoder._free) == 13


async def test_a_long_prompt_gives_its_pages_to_a_listener_and_starts_again(monkeypatch):
    monkeypatch.setattr(page_forecast, "_LOW_LIMIT", 0)
    script, prompt = Script(pages=14), long_prompt(3100)
    alone = await tokens_of(script.start("L", 6, prompt=prompt))
    script.steps.clear()
    record_chunks(script)
    listener = script.start("s", 5, deadline=1, prompt=long_prompt(254))
    _, answer = await asyncio.gather(tokens_of(listener), tokens_of(script.start("L", 6, prompt=prompt)))
    assert "".join(script.steps) == "s.s.ss" + "...." + "L" * 5 and answer == alone
