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
    return request.param
