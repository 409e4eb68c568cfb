import os
import signal

import pytest

pytestmark = pytest.mark.gpu


async def test_greedy_text_on_a_gpu_is_the_same_after_a_kill(cluster, tmp_path):
    from tests.replica.tiny import save_language_model

    arguments = {"device": "cuda", "dtype": "float32"}
    stage = {"name": "think", "engine": "transformers", "engine_args": arguments}
    head = await cluster.by_hand(stage | {"model": save_language_model(tmp_path / "llama")}, patience_s=240)
    asked = {"temperature": 0, "ignore_eos": True}
    undisturbed = await head.stream(600, **asked).whole()
    (stream,) = await head.flowing(1, 600, **asked)
    os.kill(head.busiest()["pid"], signal.SIGKILL)
    assert await stream.whole() == undisturbed
    assert len(head.replicas("down")) == 1
