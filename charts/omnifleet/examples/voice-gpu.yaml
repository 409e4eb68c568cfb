# Speech in, speech out: `listen` on small GPUs, `think` on large ones, `speak` on CPUs.
# It needs KEDA, the Prometheus Operator, nodes with these `pool` labels, and a ReadWriteMany claim `models`.
pipeline:
  name: voice
  cold_start_timeout_s: 1200 # A new node, the image, and then the model.
  stages:
    - name: listen
      engine: whisper
      model: openai/whisper-large-v3-turbo
      num_gpus: 1
      autoscale: {min: 0, max: 4, down_delay_s: 900}
    - name: think
      engine: transformers
      model: Qwen/Qwen2.5-7B-Instruct
      final_output_type: text
      default_sampling_params: {max_tokens: 256}
      num_gpus: 1
      num_cpus: 4
      autoscale: {min: 2, max: 8}
    - name: speak
      engine: piper
      model: en_US-ljspeech-medium
      final_output_type: audio
      num_cpus: 2
      num_replicas: 2

coordinator:
  replicas: 2
etcd:
  bundled: true

stageDefaults:
  image: omnifleet-cuda
  modelCache:
    persistentVolumeClaim: {claimName: models}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

stages:
  listen:
    nodeSelector: {pool: gpu-small}
    resources:
      requests: {cpu: "2", memory: 8Gi}
  think:
    nodeSelector: {pool: gpu-large}
    shmSize: 8Gi
    resources:
      requests: {memory: 32Gi}
  speak:
    tolerations: []
    resources:
      requests: {memory: 2Gi}

autoscaling:
  kind: keda
  keda:
    prometheusUrl: http://prometheus-operated.monitoring.svc:9090

metrics:
  serviceMonitor:
    enabled: true
