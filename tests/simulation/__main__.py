"""python -m tests.simulation --seeds 20000"""

import logging
from collections import Counter

import click

from tests.simulation.background.world import JobWorld
from tests.simulation.rollouts import RolloutWorld
from tests.simulation.world import World


@click.command()
@click.option("--seeds", default=1000)
@click.option("--first", default=0, help="To look into one failure: --first SEED --seeds 1.")
@click.option("--background", is_flag=True, help="Background jobs, with faults of heads and of the store.")
@click.option("--rollouts", is_flag=True, help="A new version, good or bad, rolled out under faults.")
def main(seeds, first, background, rollouts):
    logging.disable(logging.NOTSET if seeds == 1 else logging.CRITICAL)
    endings, failures = Counter(), 0
    for seed in range(first, first + seeds):
        try:
            endings += (JobWorld if background else RolloutWorld if rollouts else World)(seed).run()
        except Exception as error:
            if seeds == 1:
                raise
            failures += 1
            click.echo(f"seed {seed}: {error!r}")
    click.echo(f"{seeds} seeds, {failures} failed. Requests: {dict(endings.most_common())}")
    raise SystemExit(bool(failures))


main()
