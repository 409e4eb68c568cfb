import functools
import hashlib
import http.server
import json
import threading
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.cluster import free_port
from tests.replica.tiny import save_language_model


class ModelScope(http.server.BaseHTTPRequestHandler):
    """The two routes that ModelScope's own client needs to download a model."""

    def __init__(self, folder, *arguments):
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        super().__init__(*arguments)

    def do_GET(self):
        url, body = urlsplit(self.path), None
        if url.path == "/api/v1/models/org/tiny/repo/files":
            files = [
                {"Path": n, "Size": len(c), "Sha256": hashlib.sha256(c).hexdigest()}
                for n, c in self.files.items()
            ]
            body = json.dumps({"Code": 200, "Success": True, "Data": {"Files": files}}).encode()
        elif url.path == "/api/v1/models/org/tiny/repo":
            body = self.files[parse_qs(url.query)["FilePath"][0]]
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body or b"")


@pytest.fixture
def modelscope(tmp_path):
    save_language_model(tmp_path / "hub")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(ModelScope, tmp_path / "hub")
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        yield {
            "VLLM_USE_MODELSCOPE": "True",
            "MODELSCOPE_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "MODELSCOPE_CACHE": str(tmp_path / "cache"),
            "MODELSCOPE_HOME": str(tmp_path / "home"),
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # Or its client asks a cloud's metadata address.
            "HF_HUB_OFFLINE": "1",
        }
        server.shutdown()


async def test_a_model_comes_from_modelscope_when_asked(cluster, modelscope):
    found = await cluster.finish("omni-head", "run", "org/tiny", "--raw", "--prompt", "x", env=modelscope)
    assert found.returncode == 0
    assert list((cluster.folder / "cache").rglob("model.safetensors"))
    missing = await cluster.finish("omni-head", "check", "org/other", env=modelscope)
    assert (missing.returncode, "ModelScope" in missing.log) == (1, True)


async def test_a_models_own_code_does_not_run_unless_it_is_trusted(cluster, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    config = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise RuntimeError('the code of the model ran')")
    run, environment = (
        ("omni-head", "run", folder, "--prompt", "x"),
        {"HF_MODULES_CACHE": str(tmp_path / "modules")},
    )
    trust = '{"0": {"engine_args": {"trust_remote_code": true}}}'
    refused, trusted = (
        cluster.start(*run, env=environment),
        cluster.start(*run, "--stage-overrides", trust, env=environment),
    )
    assert (await refused.exit_status(), await trusted.exit_status()) == (1, 1)
    assert "trust_remote_code" in refused.log and "the code of the model ran" not in refused.log
    assert "the code of the model ran" in trusted.log


async def test_check_and_serve_give_a_cross_encoder_that_is_to_generate_the_same_refusal(cluster):
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    task = "--stage-overrides", '{"model": {"task": "generate"}}'
    commands = [("check", model), ("serve", model, "--port", free_port(), "--coordinator-port", free_port())]
    for process in [cluster.start("omni-head", *command, *task) for command in commands]:
        assert await process.exit_status() == 1
        assert f"{model} (BertForSequenceClassification) is a cross-encoder or classifier" in process.log
        assert "valid" not in process.log and "Traceback" not in process.log
