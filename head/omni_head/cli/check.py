"""omni-head check"""

import json
import subprocess
import sys
from collections import defaultdict
from typing import get_args

import click

from omni_head.cli import options
from omni_head.deployment import WorkerBackend, fit_together
from omni_head.scaling.launchers.gpu_memory import check_gpu_fractions, check_local_gpus
from omni_head.scaling.launchers.process import isolated_python
from omni_pipeline import PipelineError
from omni_pipeline.config.catalog import missing_libraries
from omni_pipeline.config.spec import Pipeline
from omni_runtime import command
from omni_runtime.table import table

_IMPORT_TIMEOUT_S = 300
_HEADER = ("STAGE", "ENGINE", "MODEL", "INPUTS", "REPLICAS", "OUTPUT")


@click.command()
@options.pipelines_argument
@command.stage_overrides_option
@command.option(
    "--worker-backend",
    type=click.Choice(get_args(WorkerBackend)),
    default="process",
    help="The backend that serve will use. With process, the replicas must fit on this machine's GPUs.",
)
@command.reports_errors
def check(sources: tuple[str, ...], stage_overrides: str | None, worker_backend: WorkerBackend) -> None:
    """Check each PIPELINE, and each stage's class, arguments and kind of model. Loads no weights.

    Several pipelines must also fit together: their names, their shared pools and their GPUs.
    """
    pipelines = fit_together(options.read_pipelines(sources, stage_overrides))
    warnings = _check_gpus(pipelines, worker_backend)
    for source, pipeline in zip(sources, pipelines, strict=True):
        _check_code(source, pipeline)

    click.echo("\n\n".join(map(_describe, pipelines)))
    if len(pipelines) > 1:
        click.echo("\nThey can be served together.")
    for line in _shared_pools(pipelines):
        click.echo(line)
    for warning in warnings:
        click.echo(f"\nWarning: {warning}", err=True)
    if problem := missing_libraries([stage for each in pipelines for stage in each.stages]):
        click.echo(f"\nReplicas cannot run on this machine yet: {problem}", err=True)


def _check_gpus(pipelines: list[Pipeline], worker_backend: WorkerBackend) -> list[str]:
    """Returns warnings."""
    if worker_backend == "ray":
        return [warning for each in pipelines for warning in check_gpu_fractions(each)]
    try:
        return check_local_gpus(*pipelines) if worker_backend == "process" else []
    except PipelineError as error:
        raise PipelineError(f"{error}. If replicas run elsewhere, add --worker-backend none") from None


def _check_code(source: str, pipeline: Pipeline) -> None:
    arguments = [*isolated_python(), "omni_replica.check", source, json.dumps(pipeline.origin.overrides)]
    try:
        if subprocess.run(arguments, timeout=_IMPORT_TIMEOUT_S).returncode:
            sys.exit(1)
    except subprocess.TimeoutExpired:
        raise PipelineError(f"importing the stages' code took over {_IMPORT_TIMEOUT_S} s") from None


def _describe(pipeline: Pipeline) -> str:
    rows = [
        (
            s.name,
            s.engine,
            s.model or "-",
            ",".join(s.inputs) or "-",
            s.num_replicas,
            s.final_output_type or "-",
        )
        for s in pipeline.stages
    ]
    return f'Pipeline "{pipeline.name}" is valid.\n\n{table(_HEADER, rows)}'


def _shared_pools(pipelines: list[Pipeline]) -> list[str]:
    users = defaultdict[str, list[str]](list)
    for pipeline in pipelines:
        for stage in pipeline.stages:
            if stage.pool:
                users[stage.pool].append(f"{pipeline.name}/{stage.name}")
    return [f"{pool} is a shared pool, used by {', '.join(stages)}." for pool, stages in users.items()]
