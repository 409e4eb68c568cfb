# A pipeline file, as docs/pipeline-file.md describes it. It is the one place for a stage's num_replicas,
# autoscale, num_gpus, num_cpus and drain_grace_s.
pipeline:
  name: synthetic
  stages:
    - name: synthetic
      engine: synthetic

# More pipeline files, by name. Stages that name one `pool` share a Deployment. With any of these, `pipeline`
# is served only if you have changed it.
pipelines: {}

# How the heads try a new version of a pipeline, before its pods may replace the old ones.
rollout:
  trialSeconds: 30 # How long it must serve beside the old one.
  canaryPercent: 0 # It keeps this share of the traffic, until an upgrade sets 0 again.

# Named keys, with their shares and limits. See docs/tenants.md.
tenants:
  existingSecret: "" # A Secret that holds the tenants file. An edit of it restarts nothing.
  key: tenants.yaml

# Files to put beside the pipeline, for `engine: stages.py:Class`: --set-file 'files.stages\.py=stages.py'
files: {}

# The registry and tag are added to a bare image name. One with a "/", ":" or "@" is used as it is.
images:
  registry: ""
  tag: "" # Defaults to the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

secrets:
  # A Secret with the keys cluster-secret, api-key and admin-key. Without one, the chart generates its own.
  existingSecret: ""
  # The Secret's key that holds the cluster secret, and one whose secret is accepted too while you change it
  # (see docs/security.md). Both names begin with cluster-secret.
  clusterSecretKey: cluster-secret
  secondClusterSecretKey: ""
  # false opens /v1 to whoever can reach a head, or with `tenants`, leaves only their keys.
  requireApiKey: true
  # A Secret with tls.crt, tls.key and ca.crt, to use for gRPC. The cluster secret encrypts it otherwise.
  grpcTlsSecret: ""

# head, coordinator, etcd, store, stageDefaults and each of `stages` also take these, in Kubernetes' own form:
#   resources, env, envFrom, volumes, volumeMounts, nodeSelector, tolerations, affinity,
#   topologySpreadConstraints, priorityClassName, runtimeClassName, serviceAccountName
# and podAnnotations, podLabels, extraArgs, and disruptionBudget ({maxUnavailable: 1}, or a minAvailable).

head:
  replicas: 2
  image: omnifleet
  host: 0.0.0.0 # "::" on an IPv6 cluster.
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  tls:
    secret: "" # A Secret with tls.crt and tls.key turns on HTTPS.
    mutual: false # Clients need a certificate from that Secret's ca.crt.
  # How long a head that is told to stop goes on taking requests, until load balancers drop it.
  preStopSeconds: 10
  # How long its running requests then get. It exits as soon as the last has ended.
  drainSeconds: 600
  minReadySeconds: 5
  resources:
    requests: {cpu: "1", memory: 512Mi}

coordinator:
  replicas: 1 # More than one need etcd.
  image: omnifleet
  resources:
    requests: {cpu: 100m, memory: 128Mi}

etcd:
  bundled: false # Three members, with mutual TLS.
  endpoints: [] # Or your own: https://HOST:2379
  prefix: "" # Such as /omnifleet/staging. Give each release on one etcd its own.
  # A Secret with ca.crt, tls.crt and tls.key. Without one, the chart generates one for a bundled etcd.
  tlsSecret: ""
  clientCertificate: true # false, if your own etcd wants none and that Secret has only ca.crt.
  # The rest is for a bundled etcd.
  image: omnifleet-etcd
  storage: 1Gi
  storageClassName: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# Where the heads keep responses, calls and voices. Without one of the first two, each head keeps its own in
# memory. See docs/store.md.
store:
  urlSecret: "" # A Secret whose key `url` is the redis:// or rediss:// URL of your own Valkey or Redis.
  bundled: false # Or one Valkey, on a volume.
  # The rest is for a bundled Valkey.
  passwordSecret: "" # A Secret whose key `password` is letters and digits. Without one, the chart generates it.
  image: valkey/valkey:9.1
  maxMemory: 1gb # Past this, requests that would store more get 503.
  storage: 4Gi
  storageClassName: ""
  resources:
    requests: {cpu: 250m, memory: 1536Mi}

# For every stage.
stageDefaults:
  image: omnifleet
  gpuResource: nvidia.com/gpu # The resource that num_gpus requests.
  # A volume, such as {persistentVolumeClaim: {claimName: models}}, to use as ~/.cache.
  # Without one, each pod downloads its model.
  modelCache: {}
  shmSize: 1Gi # /dev/shm. What is used of it counts as the pod's memory.
  loadTimeoutSeconds: 900 # To download and load the model. Then the container is restarted.
  # A new pod is up before an old one drains, so an update needs room for one more. With no spare GPU, swap the two
  # numbers. More than one pod at a time could stop the old version's last replica while it still has requests.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 5

# By STAGE, PIPELINE/STAGE or a shared pool's name. A key here replaces that key of stageDefaults, whole.
stages: {}

# Which autoscaler applies a stage's `autoscale`.
autoscaling:
  kind: "" # hpa or keda. Only keda scales to zero.
  keda:
    prometheusUrl: "" # A Prometheus that scrapes the heads.
    pollingSeconds: 5 # How often KEDA checks a stage that has no replicas.
    triggerMetadata: {} # Extra settings for KEDA's Prometheus trigger, such as authModes.
    authenticationRef: {}

metrics:
  serviceMonitor:
    enabled: false # Needs the Prometheus Operator.
    labels: {} # The labels by which your Prometheus selects ServiceMonitors.
    interval: 10s
    tlsConfig: {} # To scrape heads that have head.tls.
  alerts:
    enabled: false # A PrometheusRule, which needs the Prometheus Operator.
    labels: {} # The labels by which your Prometheus selects rules.
  dashboard:
    enabled: false # A ConfigMap for Grafana's sidecar.
    labels: {grafana_dashboard: "1"}

networkPolicy:
  enabled: true
  # Lists of NetworkPolicy peers. An empty `clients` admits anyone to the heads' port, and an empty
  # `scrapers` admits anyone to the replicas' health and metrics port.
  clients: []
  scrapers: []

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch # Otherwise every start walks the whole model cache.
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
