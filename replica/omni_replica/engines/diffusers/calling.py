"""Runs any diffusers pipeline by calling it, with requests that ask for the same as one batch."""

import re
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from omni_pipeline import InvalidRequest, Progress
from omni_pipeline.errors import unknown
from omni_replica import Request
from omni_replica.engines.diffusers.loading import Model
from omni_replica.engines.diffusers.order import ARGUMENTS, Order, call_parameters
from omni_replica.engines.line import Device, Line, Ticket

_WAIT_FOR_OTHERS_S = 0.02
_FROM_IMAGE = re.compile("Img2Img|ImageTo|Image2|Pix2Pix|Upscale|Inpaint|Edit")
_NOT_EXTRA = {"prompt", "image", "width", "height", "generator", "output_type", "return_dict", "batch_size"}
_NOT_EXTRA |= {"num_images_per_prompt", "num_videos_per_prompt", *ARGUMENTS}


@dataclass
class _Call:
    pipeline: Any
    own: dict[str, Any]
    """In a batch, each of these becomes a list."""
    shared: dict[str, Any]


class _Abandoned(Exception):
    pass


class Caller:
    def __init__(self, model: Model, device: Device, max_batch: int, output_type: str) -> None:
        self._for_text, self._for_images = model.pipeline, model.for_images()
        self.running = model.pipeline
        self.parameters = call_parameters(self._for_text) | call_parameters(
            self._for_images or self._for_text
        )
        self._output_type = output_type
        self._line = Line(device, self._advance, max_batch, _WAIT_FOR_OTHERS_S if max_batch > 1 else 0)
        for pipeline in {self._for_text, self._for_images} - {None}:
            if hasattr(pipeline, "check_inputs"):
                pipeline.check_inputs = _blaming_the_caller(pipeline.check_inputs)

    async def call(self, request: Request, order: Order) -> AsyncGenerator[Any, None]:
        """Yields each Progress, and last this request's part of the pipeline's output."""
        call = self._prepare(request, order)
        # Some pipelines read a list of images as references for every prompt, which would mix callers.
        alone = id(call) if order.image or "prompt" not in call.own else None
        group = msgspec.json.encode((id(call.pipeline), list(call.own), call.shared, order.size, alone))
        ticket = Ticket(call, request.priority)
        async with aclosing(self._line.follow(ticket, group)) as steps:
            async for progress in steps:
                yield progress
        yield ticket.result

    def _prepare(self, request: Request, order: Order) -> _Call:
        pipeline = self._for_images if order.image else self._for_text
        if pipeline is None:
            raise InvalidRequest("image: this model cannot start from an image", param="image")
        takes, extra = call_parameters(pipeline), request.params.extra or {}
        for name in extra.keys() - (allowed := takes.keys() - _NOT_EXTRA):
            raise InvalidRequest(f"extra: {unknown('argument', name, sorted(allowed))}", param="extra")
        if not order.image and _needs_an_image(pipeline):
            raise InvalidRequest("image: this model needs an image to start from", param="image")
        shared: dict[str, Any] = (
            order.arguments | extra | {"output_type": self._output_type, "return_dict": False}
        )
        if order.size:
            width, height = order.size
            exactly = {
                "max_area": width * height,
                "use_resolution_binning": False,
            }  # Or some choose their own.
            shared = {"width": width, "height": height} | exactly | shared
        if order.image and "strength" in takes and "num_inference_steps" in takes:
            strength, steps = (
                shared.get(name, takes[name].default) for name in ("strength", "num_inference_steps")
            )
            if strength and steps and strength * steps < 1:
                raise InvalidRequest("strength: it is too low to leave any step to run", param="strength")
        own = {
            "prompt": request.text,
            "negative_prompt": shared.pop("negative_prompt", None),
            "image": order.image,
            "generator": order.generator(),
        }
        return _Call(
            pipeline,
            {name: value for name, value in own.items() if name in takes and value is not None},
            {name: value for name, value in shared.items() if name in takes},
        )

    def _advance(self, batch: list[Ticket[_Call]]) -> None:
        first = batch[0].work
        pipeline, own = first.pipeline, dict(first.own)
        if len(batch) > 1:
            own = {name: [ticket.work.own[name] for ticket in batch] for name in own}
        for ticket in batch:  # A call that failed may have drawn from it.
            if generator := ticket.work.own.get("generator"):
                generator.manual_seed(generator.initial_seed())
        # Not every pipeline has a callback, but all of them count their steps on a progress bar.
        for each in (pipeline, *vars(pipeline).values()):
            if hasattr(each, "set_progress_bar_config"):
                each.progress_bar = lambda iterable=None, total=None: _Bar(batch, self._line, iterable, total)
        self.running, vae = pipeline, getattr(pipeline, "vae", None)
        precision = vae and vae.dtype
        try:
            with suppress(_Abandoned):
                outputs = pipeline(**own, **first.shared)
                for ticket, output in zip(
                    batch, outputs[0] if isinstance(outputs, tuple) else outputs, strict=True
                ):
                    ticket.result = output
        except Exception:
            if vae and vae.dtype != precision:  # It was widened for the decoding that failed.
                vae.to(precision)
            raise
        finally:
            pipeline.maybe_free_model_hooks()  # It also empties the step cache.


class _Bar:
    """As much of tqdm as pipelines use."""

    def __init__(
        self, batch: list[Ticket[_Call]], line: Line[_Call], iterable: Iterable[Any] | None, total: int | None
    ) -> None:
        self._batch, self._line, self._steps = batch, line, [] if iterable is None else list(iterable)
        self._done, self._total = 0, total or len(self._steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        for step in self._steps:
            yield step
            self.update()

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None

    def update(self, count: int = 1) -> None:
        if all(ticket.has_left for ticket in self._batch):
            raise _Abandoned
        self._done = min(self._done + count, self._total)
        for ticket in self._batch:
            ticket.progress = Progress(self._done, self._total)
        self._line.announce()


def _needs_an_image(pipeline: Any) -> bool:
    image = call_parameters(pipeline).get("image")
    return image is not None and (
        image.default is image.empty or bool(_FROM_IMAGE.search(type(pipeline).__name__))
    )


def _blaming_the_caller(check: Any) -> Any:
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return check(*args, **kwargs)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None

    return checked
