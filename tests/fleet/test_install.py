"""The product as a user installs it, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import wave

import pytest

from tests.cluster import ROOT, counting

pytestmark = pytest.mark.install


def call(*arguments, cwd=None):
    return subprocess.run(list(map(str, arguments)), cwd=cwd, capture_output=True, text=True, timeout=550)


def succeed(*arguments, cwd=None):
    result = call(*arguments, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree, as it is now."""
    folder = tmp_path_factory.mktemp("source") / "omnifleet"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".venv*", ".git", ".*_cache"))
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
        succeed(*git, *arguments)
    return folder


def install(folder, *requirement):
    succeed(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile")
    succeed(*pip, "--constraint", ROOT / "constraints.txt", *requirement)
    return folder / "bin/omni-head"


def lend_model_libraries(folder):
    """Stands in for installing the `voice` extra, which is a gigabyte that this environment already has."""
    (site,) = folder.glob("lib/*/site-packages")
    (site / "lent.pth").write_text(sysconfig.get_path("purelib"))


def assert_voice_answers(head, folder):
    folder_of_code = succeed(
        head.with_name("python"), "-c", "import omni_replica as r; print(r.__file__)", cwd=folder
    )
    assert folder_of_code.startswith(str(folder))
    (question,) = folder.glob("venv/lib/*/site-packages/omni_pipeline/bundled/question.wav")
    assert "93 million miles" in succeed(head, "run", "voice", "--audio", question, cwd=folder)
    with wave.open(str(folder / "speak.wav")) as answer:
        assert answer.getnframes() > 2 * answer.getframerate()


def test_a_wheel_installs_without_torch_and_runs(source, tmp_path):
    succeed(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source)
    head = install(tmp_path / "venv", *tmp_path.glob("*.whl"))
    assert "No module named 'torch'" in call(head.with_name("python"), "-c", "import torch").stderr
    assert succeed(head, "run", "synthetic", "--prompt", "x", cwd=tmp_path) == counting(16) + "\n"
    refused = call(head, "run", "voice", "--prompt", "x", cwd=tmp_path)
    assert refused.returncode == 1
    assert 'pip install "omnifleet[voice]"' in refused.stderr

    lend_model_libraries(tmp_path / "venv")
    assert_voice_answers(head, tmp_path)


def test_a_git_url_installs_and_runs(source, tmp_path):
    head = install(tmp_path / "venv", "--no-deps", f"git+file://{source}")
    lend_model_libraries(tmp_path / "venv")
    assert_voice_answers(head, tmp_path)
