"""The fenced blocks of the README and docs/, and a shell in which to follow them."""

import re
import shlex
import textwrap
from typing import NamedTuple

from tests.cluster import BIN, ROOT, until

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)

_LASTS = re.compile(r"omni-head serve|omni-replica|omni-coordinator|--watch")
# A reader gives each server a terminal of its own, and goes on when it says that it is up.
_PRELUDE = """
set -e
trap 'echo stopped early; wait' ERR  # The shell stays, so that the test can find and end its children.
curl() { command curl --fail-with-body --no-progress-meter "$@"; echo; }
keep() {
    log=$(mktemp -p .) up=$1; shift
    env "$@" >$log 2>&1 &
    until grep -Eq "$up" $log; do kill -0 $! || { cat $log; return 1; }; sleep 0.1; done
}
"""


class Block(NamedTuple):
    page: str
    language: str
    text: str

    def __str__(self):
        return f"{self.page}: {self.text.splitlines()[0][:50]}"

    @property
    def lines(self):
        return [line for line in self.text.replace("\\\n", "").splitlines() if line]

    @property
    def our_commands(self):
        """Each as its words, from the program's name on."""
        commands = [shlex.split(line, comments=True) for line in self.lines]
        return [words[at:] for words in commands for at, word in enumerate(words) if word.startswith("omni-")]


BLOCKS = [
    Block(page.stem, language, textwrap.dedent(text))
    for page in PAGES
    for _, language, text in FENCE.findall(page.read_text())
]
FOUND = set()


def block(page, words):
    """The one that has these words."""
    (found,) = (each for each in BLOCKS if each.page == page and words in each.text)
    FOUND.add(found)
    return found


async def follow(cluster, *blocks, before=""):
    """Returns what they printed. Their servers run until the test ends."""
    script = [_PRELUDE, before]
    for line in (line for each in blocks for line in each.lines):
        line = line.replace("c1:", "localhost:")
        if _LASTS.search(line.partition("#")[0]):
            up = "serving" if "--worker-backend none" in line else "ready|listening on|^[^ ]+ [^ ]+ up at"
            line = f"keep '{up}' {line}"
        script.append(line)
    script.append("echo followed to the end; wait")
    shell = cluster.start("bash", "-c", f"PATH={BIN}:$PATH\n" + "\n".join(script))
    await until(
        lambda: re.search("followed to the end|stopped early", shell.log) or shell.poll() is not None, 300
    )
    assert "followed to the end" in shell.log, shell.log
    return shell.log
