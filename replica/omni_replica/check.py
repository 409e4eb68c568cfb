"""`python -m omni_replica.check PIPELINE OVERRIDES`: checks each stage's class and arguments, and loads none.

`omni-head check` runs this, because users' code never runs in a head.
"""

import sys

from omni_pipeline.errors import PipelineError
from omni_pipeline.loader import load_pipeline, parse_overrides
from omni_replica.loading import find_stage

if __name__ == "__main__":
    try:
        pipeline = load_pipeline(sys.argv[1], parse_overrides(sys.argv[2]))
        for stage in pipeline.stages:
            find_stage(pipeline, stage)
    except PipelineError as error:
        sys.exit(f"Error: {error}")
