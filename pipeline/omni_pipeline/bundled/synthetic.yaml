# Counts "0 1 2 ...". For benchmarks, drills, and trying a deployment without a model.
name: synthetic
stages:
  - name: synthetic
    engine: synthetic
    final_output_type: text
