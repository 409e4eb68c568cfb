"""Omni: the synchronous Python API."""

import asyncio
import os
import queue
from collections.abc import AsyncIterator, Coroutine, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, TypeVar, overload

from tqdm.auto import tqdm

from omni_head.api import controls, voices
from omni_head.api.client import Client, Generation
from omni_head.api.controls import Controls, Stages
from omni_head.api.lifetime import Lifetime
from omni_head.api.outputs import ModelConfig, OmniOutput
from omni_head.api.parameters import ParamsList, check_params_list
from omni_head.api.prompts import LoRARequest, Options, PromptLike, plan
from omni_head.control.orders import Order
from omni_head.control.results import ReplicaResult
from omni_pipeline import InvalidRequest, OmniError, SamplingParams

T = TypeVar("T")
Prompts = PromptLike | Iterable[PromptLike]
_LEAST_AHEAD = 256


class Omni(Lifetime, Controls[list[ReplicaResult]]):
    """The constructor returns once every stage is up. Any thread may use it, even one with an event loop."""

    @overload
    def generate(
        self,
        prompts: Prompts,
        sampling_params_list: ParamsList = None,
        *,
        py_generator: Literal[False] = False,
        **options: Any,
    ) -> list[OmniOutput]: ...

    @overload
    def generate(
        self,
        prompts: Prompts,
        sampling_params_list: ParamsList = None,
        *,
        py_generator: Literal[True],
        **options: Any,
    ) -> Generator[OmniOutput, None, None]: ...

    def generate(  # type: ignore[misc]
        self,
        prompts: Prompts,
        sampling_params_list: ParamsList = None,
        *,
        py_generator: bool = False,
        use_tqdm: bool = True,
        output_modalities: Sequence[str] | None = None,
        lora_request: LoRARequest | str | None = None,
        priority: int = 0,
        timeout_s: float | None = None,
        return_exceptions: bool = False,
    ) -> Iterable[Any]:
        """One output for each prompt, in order. Every prompt is checked before any runs.

        The first error ends the call, unless `return_exceptions` puts each in the place of its output.
        """
        client = self._wait_for_start()
        params = check_params_list(self._pipeline, sampling_params_list)
        options = Options(params, output_modalities, lora_request, priority, timeout_s=timeout_s)
        is_one = isinstance(prompts, str | bytes | os.PathLike | Mapping) or not isinstance(prompts, Iterable)
        answers: list[Generation | OmniError] = []
        for index, prompt in enumerate([prompts] if is_one else list(prompts)):
            try:
                answers.append(client.reserve(plan(client.job_builder, prompt, client.new_id(), options)))  # type: ignore[arg-type]
            except InvalidRequest as error:
                if not return_exceptions:
                    answers.clear()  # This frees their ids, which the traceback would otherwise hold.
                    raise error if is_one else _with_prompt_index(error, index) from None
                answers.append(error)
        outputs = self._outputs(client, answers, use_tqdm, return_exceptions)
        return outputs if py_generator else list(outputs)

    def encode(self, prompts: Prompts, pooling_params: ParamsList = None, **options: Any) -> list[OmniOutput]:
        """Like `generate`, for each prompt's `embedding`."""
        outputs: list[OmniOutput] = self.generate(
            prompts, pooling_params, output_modalities=["embedding"], **options
        )
        return outputs

    def rerank(
        self, query: str, documents: Sequence[str], truncate_prompt_tokens: int | None = None, **options: Any
    ) -> list[float]:
        """Each document's score, in the order given. A higher score is a better answer to the query."""
        params = SamplingParams(query=query, truncate_prompt_tokens=truncate_prompt_tokens)
        outputs = self.generate(documents, params, output_modalities=["score"], **options)
        return [output.scores[0] for output in outputs]

    def abort(self, request_ids: str | Iterable[str]) -> None:
        """Aborts these requests. Their outputs keep what has been generated, with finish reason "abort"."""
        self._run(controls.abort(self._wait_for_start(), request_ids))

    def add_voice(self, name: str, ref_audio: Any, ref_text: str | None = None) -> None:
        """Keeps a recording, which `voice=name` then selects. `ref_text` is what it says."""
        self._run(voices.add(self._wait_for_start(), name, ref_audio, ref_text))

    def remove_voice(self, name: str) -> None:
        self._run(voices.remove(self._wait_for_start(), name))

    def list_voices(self) -> list[str]:
        """The stages' own voices, and then those that were added."""
        return self._run(voices.names(self._wait_for_start()))

    def check_health(self) -> None:
        """Raises if some stage has no replica up."""
        controls.check_health(self._wait_for_start())

    def is_paused(self, stages: Stages = None) -> bool:
        return any(desired.pause for desired in controls.desired_states(self._wait_for_start(), stages))

    def is_sleeping(self, stages: Stages = None) -> bool:
        return any(desired.sleep for desired in controls.desired_states(self._wait_for_start(), stages))

    def get_model_config(self, stage: str | int | None = None) -> ModelConfig:
        """Returns the model config of `stage`, or by default of the first language model."""
        return self._run(controls.describe(self._wait_for_start(), stage))

    def get_tokenizer(self, stage: str | int | None = None) -> Any:
        return controls.load_tokenizer(self.get_model_config(stage))

    def close(self) -> None:
        """Fails running requests, and stops the local replicas."""
        self.__exit__()

    def _after_init(self) -> None:
        self._wait_for_start()

    def _order(self, order: Order) -> list[ReplicaResult]:
        return self._run(controls.give(self._wait_for_start(), order))

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._background.run(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def _outputs(
        self, client: Client, answers: list[Generation | OmniError], use_tqdm: bool, return_exceptions: bool
    ) -> Generator[OmniOutput | Exception, None, None]:
        results: queue.SimpleQueue[tuple[int, OmniOutput | Exception]] = queue.SimpleQueue()
        ahead = asyncio.Semaphore(0)  # Limits how far the work runs ahead of the caller's reading.

        async def answer(index: int, each: Generation | OmniError) -> None:
            try:
                results.put((index, await each.whole() if isinstance(each, Generation) else each))
            except Exception as error:
                results.put((index, error))

        async def works() -> AsyncIterator[Coroutine[Any, Any, None]]:
            for _ in range(max(2 * client.room, _LEAST_AHEAD)):
                ahead.release()
            for index, each in enumerate(answers):
                await ahead.acquire()
                yield answer(index, each)

        running, early = self._background.run(client.keep_busy(works())), {}
        try:
            with closing(tqdm(total=len(answers), unit=" prompts", disable=not use_tqdm)) as bar:
                for index in range(len(answers)):
                    while index not in early:
                        arrived, early[arrived] = results.get()
                        bar.update()
                    self._background.loop.call_soon_threadsafe(ahead.release)
                    if isinstance(result := early.pop(index), Exception) and not return_exceptions:
                        raise _with_prompt_index(result, index) if len(answers) > 1 else result
                    yield result
        finally:
            running.cancel()
            for each in answers:
                if isinstance(each, Generation):
                    each.is_closed = True  # At once, so that its id may be used again.
            self._background.loop.call_soon_threadsafe(client.head.recorder.log_summary)


def _with_prompt_index(error: Exception, index: int) -> Exception:
    return (
        type(error)(f"prompt {index}: {error}", param=error.param) if isinstance(error, OmniError) else error
    )
