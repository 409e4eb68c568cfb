"""omni-head"""

import click

from omni_head.cli.check import check
from omni_head.cli.drill import drill
from omni_head.cli.remote import drain, status
from omni_head.cli.run import run
from omni_head.cli.serve import serve
from omni_pipeline.command import SETTINGS


@click.group(context_settings=SETTINGS, commands=[serve, run, check, status, drain, drill])
@click.version_option(package_name="omnifleet")
def main() -> None:
    """Serve a multi-stage model pipeline from a fleet of replicas.

    PIPELINE is a pipeline file, a bundled name (voice, chat, synthetic), or a model id or folder.
    """
