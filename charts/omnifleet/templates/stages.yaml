{{/* Takes (list $ pool). */}}
{{- define "omnifleet.replica.own" -}}
{{- $root := first . -}}
{{- $settings := (last .).settings -}}
{{- $user := first (last .).users -}}
{{- $stage := $user.stage -}}
{{- $files := include "omnifleet.files" (list $root (list (include "omnifleet.replicasPipeline" $user | fromJson))) | fromJson -}}
{{- $drain := 25 -}}
{{- range list $user.pipeline $stage -}}
{{- if not (kindIs "invalid" .drain_grace_s) }}{{ $drain = ceil .drain_grace_s }}{{ end -}}
{{- end -}}
container:
  command: [omni-replica]
  args:
    - /etc/omnifleet/pipeline/pipeline.yaml
    - --stage={{ $stage.name }}
    - --coordinator={{ include "omnifleet.coordinatorAddress" $root }}
    - --host=$(POD_IP)
    - --port=5555
    - --payload-port=5556
    - --health-port=8080
    {{- include "omnifleet.credentials.args" $root | nindent 4 }}
  env:
    - name: POD_IP
      valueFrom: {fieldRef: {fieldPath: status.podIP}}
    - {name: XDG_CACHE_HOME, value: /cache}
    {{- if not $stage.num_gpus }}
    # A CUDA image may otherwise see every GPU of its node, without having asked for one.
    - {name: NVIDIA_VISIBLE_DEVICES, value: void}
    {{- end }}
  ports:
    - {name: work, containerPort: 5555}
    - {name: payloads, containerPort: 5556}
    - {name: health, containerPort: 8080}
  # The other probes wait for this one, so a model load that blocks Python causes no restart.
  startupProbe:
    httpGet: {path: /started, port: health}
    periodSeconds: 2
    timeoutSeconds: 2
    failureThreshold: {{ div (add1 $settings.loadTimeoutSeconds) 2 }}
  # Heads use a replica whether or not it is ready. Readiness lets the Deployment stop an old one, so heads decide it.
  readinessProbe: {httpGet: {path: /accepted, port: health}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
  livenessProbe: {httpGet: {path: /health, port: health}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
  volumeMounts:
    - {name: pipeline, mountPath: /etc/omnifleet/pipeline, readOnly: true}
    - {name: model-cache, mountPath: /cache}
    - {name: shm, mountPath: /dev/shm}
    {{- include "omnifleet.credentials.mounts" $root | nindent 4 }}
volumes:
  - {{ toJson $files.volume }}
  - name: model-cache
    {{- $settings.modelCache | default (dict "emptyDir" dict) | toYaml | nindent 4 }}
  - name: shm
    emptyDir: {medium: Memory, sizeLimit: {{ quote $settings.shmSize }}}
  {{- include "omnifleet.credentials.volumes" $root | nindent 2 }}
# The drain, 10 s to close the engine, and 10 s to spare.
grace: {{ add $drain 20 }}
annotations: {{ toJson $files.annotations }}
{{- end }}

{{/* Takes (list stage settings). The settings' resources, plus the CPUs and GPUs that the pipeline asks for. */}}
{{- define "omnifleet.replica.resources" -}}
{{- $settings := last . -}}
{{- $resources := $settings.resources | default dict | deepCopy -}}
{{- with (first .).num_cpus -}}
{{- $_ := merge $resources (dict "requests" (dict "cpu" (toString .))) -}}
{{- end -}}
{{- with (first .).num_gpus -}}
{{- $_ := mergeOverwrite $resources (dict "limits" (dict $settings.gpuResource (int .))) -}}
{{- end -}}
{{ toYaml $resources }}
{{- end }}

{{/*
Takes (list $ name). The autoscaler sets the replica count of a stage with autoscale. But omitting a count
that Helm set earlier would reset it to 1, so the current count is kept until something else has changed it.
*/}}
{{- define "omnifleet.replica.inheritedCount" -}}
{{- with lookup "apps/v1" "Deployment" (first .).Release.Namespace (last .) -}}
{{- $isOurs := false -}}
{{- range .metadata.managedFields -}}
{{- if and (eq .manager "helm") (hasKey (dig "fieldsV1" "f:spec" dict .) "f:replicas") }}{{ $isOurs = true }}{{ end -}}
{{- end -}}
{{- if and $isOurs (gt (int .spec.replicas) 1) }}{{ int .spec.replicas }}{{ end -}}
{{- end -}}
{{- end }}

{{- range $pool := (include "omnifleet.fleet" . | fromJson).pools }}
{{- $name := $pool.name }}
{{- $who := list $ "replica" $pool }}
{{- $settings := $pool.settings }}
{{- $_ := set $settings "resources" (include "omnifleet.replica.resources" (list (first $pool.users).stage $settings) | fromYaml) }}
{{- $own := include "omnifleet.replica.own" (list $ $pool) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" $who | nindent 4 }}
spec:
  {{- if not $pool.size.autoscale }}
  replicas: {{ int $pool.size.num_replicas }}
  {{- else }}
  {{- with include "omnifleet.replica.inheritedCount" (list $ $name) }}
  replicas: {{ . }}
  {{- end }}
  {{- end }}
  minReadySeconds: {{ int $settings.minReadySeconds }}
  # Includes ten minutes to get a node and pull the image.
  progressDeadlineSeconds: {{ add $settings.loadTimeoutSeconds $settings.minReadySeconds 600 }}
  strategy:
    rollingUpdate: {{- toYaml $settings.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "omnifleet.selector" $who | nindent 6 }}
  template: {{- include "omnifleet.pod" (dict "root" $ "who" $who "settings" $settings "own" $own) | nindent 4 }}
---
{{ include "omnifleet.disruptionBudget" (list $ $name $who $settings) }}
{{- end }}
