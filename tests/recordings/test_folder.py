"""`omni-head run --input FOLDER`"""

import json
import os

import pytest

from omni_head.batch.recording_folder import RecordingFolder
from omni_pipeline import PipelineError
from tests.recordings.files import listener, write_minutes


def records(path):
    return {each["id"]: each for each in map(json.loads, path.read_text().splitlines())}


async def test_a_folder_is_answered_file_by_file_and_a_rerun_does_only_what_is_left(cluster):
    folder, out = cluster.folder / "in", cluster.folder / "in/out"
    names = ["a b.WAV", "-x\n'é%s.wav", "deep/er/a b.WAV", "wrongly named.mp3", os.fsdecode(b"caf\xe9.wav")]
    expected = {name.replace("\udce9", "\\xe9"): write_minutes(folder / name, 1) for name in names}
    # Each needs 57 of the spool's 100 MiB, and is longer than a request may be by default.
    expected |= {name: write_minutes(folder / name, 31) for name in ("long1.wav", "long2.wav")}
    for name in (".hidden.wav", ".git/inner.wav", "deep/._a b.WAV", "notes.txt", "out/answer.wav"):
        write_minutes(folder / name, 1)
    (folder / "loop").symlink_to(folder)
    (folder / "broken.mp3").write_text("not sound")
    (folder / "empty.wav").touch()
    (folder / "dangling.wav").symlink_to("gone")
    os.mkfifo(folder / "pipe.wav")
    pipeline = cluster.pipeline(listener("ReadsLevels"), max_spool_mib=100)
    command = ("omni-head", "run", pipeline, "--input", "in", "--output-dir", "in/out")

    job = await cluster.finish(*command)
    assert (job.returncode, "5 ignored" in job.log, "in/broken.mp3: " in job.log) == (1, True, True)
    assert {name: each["text"] for name, each in records(out / "results.jsonl").items()} == expected
    problems = {"broken.mp3": "cannot be read as", "empty.wav": "is empty"}
    problems |= {"dangling.wav": "No such file", "pipe.wav": "not a regular file"}
    errors = records(out / "errors.jsonl")
    assert {name: problems[name] in each["error"] for name, each in errors.items()} == dict.fromkeys(
        problems, True
    )

    for name in problems:
        (folder / name).unlink()
    for name in ("broken.mp3", "a b.WAV"):
        write_minutes(folder / name, 2)
    timed = {"engine": listener("TimesWords")["engine"], "default_sampling_params": {"word_timestamps": True}}
    again = await cluster.finish(*command, "--stage-overrides", json.dumps({"listen": timed}))
    assert (again.returncode, "2 answered and 6 already done" in again.log) == (0, True)
    mended = records(out / "results.jsonl")["broken.mp3"]
    assert (mended["format"], mended["words"][1]) == (1, {"start": 0.5, "end": 120, "word": "Tag"})
    assert mended["segments"] == [{"start": 0, "end": 120, "text": "guten Tag"}]


def test_a_folder_with_no_recordings_or_that_is_also_the_output_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    (out := tmp_path / "out").mkdir()
    with pytest.raises(PipelineError, match="it has no recordings"):
        RecordingFolder(tmp_path, out)
    with pytest.raises(PipelineError, match="the output needs another folder"):
        RecordingFolder(tmp_path, tmp_path)
