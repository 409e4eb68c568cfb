"""The last release's files, from this repository's history."""

import compileall
import subprocess

from tests.cluster import ROOT

LAST_RELEASE = "b8fd2f6"


def unpack_last_release(folder):
    """Returns the folders that hold its packages."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", LAST_RELEASE], capture_output=True, check=True)
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    packages = list(folder.glob("*/omni_*"))
    for package in packages:  # A container cannot write bytecode, so each would compile them again.
        compileall.compile_dir(package, quiet=1)
    return [str(package.parent) for package in packages]
