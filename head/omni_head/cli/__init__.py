"""omni-head"""

import click

from omni_head.cli import control
from omni_head.cli.apply import apply, promote, remove, rollback
from omni_head.cli.bench import bench
from omni_head.cli.check import check
from omni_head.cli.drill import drill
from omni_head.cli.explain import explain
from omni_head.cli.fleet import drain, scale
from omni_head.cli.run import run
from omni_head.cli.serve import serve
from omni_head.cli.status import status
from omni_runtime.command import SETTINGS

_SECTIONS = {
    "Start a pipeline": [serve, run, check, drill],
    "Change a running fleet's pipelines": [apply, promote, rollback, remove],
    "Ask a running head": [status, explain, drain, scale, *control.COMMANDS],
    "Measure any speech server": [bench],
}


class _Sectioned(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(str(each.name), each.get_short_help_str(80)) for each in commands])


@click.group(
    cls=_Sectioned,
    context_settings=SETTINGS,
    commands=[each for commands in _SECTIONS.values() for each in commands],
)
@click.version_option(package_name="omnifleet")
def main() -> None:
    """Serve a multi-stage model pipeline from a fleet of replicas.

    PIPELINE is a pipeline file, a bundled name (voice, chat, synthetic), or a model id or folder.
    """
