# Three stages with no model, to try a cluster. It needs only the slim image, and no GPU.
pipeline:
  name: synthetic
  stages:
    - name: first
      engine: synthetic
      engine_args: {token_ms: 10, payload_mib: 1}
    - name: middle
      engine: synthetic
      engine_args: {token_ms: 20}
      num_replicas: 2
    - name: last
      engine: synthetic

head:
  resources:
    requests: {cpu: 100m, memory: 256Mi}

stageDefaults:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
