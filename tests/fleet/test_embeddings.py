import asyncio

import numpy as np
import openai
import pytest

from omni_head import AsyncOmni, Omni
from tests.replica.reference import EMBEDDER, SENTENCES, embed_directly


@pytest.fixture(scope="module")
def head(module_cluster):
    return asyncio.run(module_cluster.head(EMBEDDER, up=1))


@pytest.mark.parametrize("encoding_format", [openai.omit, "float"])
def test_a_model_id_alone_serves_the_embeddings_of_transformers_called_directly(head, encoding_format):
    answer = head.client().embeddings.create(model=EMBEDDER, input=SENTENCES, encoding_format=encoding_format)
    vectors, tokens = embed_directly()
    np.testing.assert_allclose([row.embedding for row in answer.data], vectors, atol=1e-5)
    assert ([row.index for row in answer.data], answer.usage.prompt_tokens) == ([0, 1, 2], tokens)


def test_more_inputs_than_the_queue_holds_are_one_request(head):
    assert len(head.client().embeddings.create(model=EMBEDDER, input=[[101, 102]] * 2048).data) == 2048


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": ["a", ""]}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a", "word " * 600]}, "input"),
        ({"input": [10**7]}, "input"),
        ({"input": "a", "dimensions": 8}, "dimensions"),
    ],
)
def test_what_cannot_be_embedded_is_a_400(head, fields, param):
    status, answer = head.call("/v1/embeddings", {"model": EMBEDDER} | fields)
    assert (status, answer["error"]["param"]) == (400, param)


async def test_python_encodes_and_gets_the_tokenizer_and_the_config(head):
    vectors, _ = embed_directly()
    async with AsyncOmni(EMBEDDER, coordinator=head.coordinator) as omni:
        (output,) = [output async for output in omni.encode(SENTENCES[0])]
        config, tokenizer = await omni.get_model_config(), await omni.get_tokenizer()
    np.testing.assert_allclose(output.embedding, vectors[0], atol=1e-5)
    assert (config.model, config.max_model_len, config.hf_config["hidden_size"]) == (EMBEDDER, 512, 384)
    assert len(tokenizer.encode(SENTENCES[0])) == output.metrics["model"].prompt_tokens
    with Omni(EMBEDDER, engine="openai", task="embed", base_url=head.url) as through_http:
        np.testing.assert_allclose(
            [each.embedding for each in through_http.encode(SENTENCES)], vectors, atol=1e-5
        )
