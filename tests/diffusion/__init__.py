"""The diffusers engine, on tiny random pipelines."""
