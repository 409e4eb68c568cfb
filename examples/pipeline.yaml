# omni-head run examples/pipeline.yaml --prompt "fan out and join"
name: example
stages:
  - name: words
    engine: stages.py:Words
    engine_args: {pause_s: 0.01}
  - name: shout
    engine: stages.py:Shout
  - name: count
    engine: stages.py:Count
    inputs: [words]
  - name: report
    engine: stages.py:Report
    inputs: [shout, count]
    final_output_type: text
