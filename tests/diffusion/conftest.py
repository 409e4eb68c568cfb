import functools

import pytest


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.diffusion import tiny

    @functools.cache
    def saved(name, scheduler=None):
        return tiny.save(getattr(tiny, name), tmp_path_factory.mktemp(name), scheduler)

    return saved


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    # Pictures are compared bit for bit with those of replicas, which have torch's defaults.
    # The Qwen stages of earlier tests change these for the whole process.
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = False, True
    torch.backends.cuda.enable_cudnn_sdp(True)
    return request.param
