"""The last release's files, from this repository's history."""

import io
import subprocess
import tarfile

from tests.cluster import ROOT

LAST_RELEASE = "b8fd2f6"


def unpack_last_release(folder):
    """Returns the folders that hold its packages."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", LAST_RELEASE], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return [str(package.parent) for package in folder.glob("*/omni_*")]
