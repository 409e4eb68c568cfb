"""omni-head check"""

import json
import subprocess
import sys

import click

from omni_head.cli import options
from omni_head.deployment import check_policies
from omni_head.launchers.process import isolated_python
from omni_head.table import print_table
from omni_pipeline import PipelineError, command
from omni_pipeline.catalog import missing_extras

_IMPORT_TIMEOUT_S = 300


@click.command()
@options.pipeline_argument
@command.stage_overrides_option
@command.reports_errors
def check(source: str, stage_overrides: str | None) -> None:
    """Check PIPELINE, and each stage's class and arguments. Loads no model."""
    pipeline = options.read_pipeline(source, stage_overrides)
    check_policies(pipeline)
    arguments = [*isolated_python(), "omni_replica.check", source, json.dumps(pipeline.origin.overrides)]
    try:
        if subprocess.run(arguments, timeout=_IMPORT_TIMEOUT_S).returncode:
            sys.exit(1)
    except subprocess.TimeoutExpired:
        raise PipelineError(f"importing the stages' code took over {_IMPORT_TIMEOUT_S} s") from None

    click.echo(f'Pipeline "{pipeline.name}" is valid.\n')
    print_table(
        ("STAGE", "ENGINE", "MODEL", "INPUTS", "REPLICAS", "OUTPUT"),
        [
            (
                s.name,
                s.engine,
                s.model or "-",
                ",".join(s.inputs) or "-",
                s.num_replicas,
                s.final_output_type or "-",
            )
            for s in pipeline.stages
        ],
    )
    if problem := missing_extras(stage.engine for stage in pipeline.stages):
        click.echo(f"\nReplicas cannot run on this machine yet: {problem}", err=True)
