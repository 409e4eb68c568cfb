{{- /*
Summed over the heads, omnifleet_replicas_needed is the wanted number of replicas, so the target per replica is 1.
*/ -}}

{{/* Takes a stage's autoscale. */}}
{{- define "omnifleet.scalingBehavior" -}}
scaleUp:
  stabilizationWindowSeconds: {{ dig "up_delay_s" 10 . | ceil | int }}
  # Scale up in one step, since every further step would wait for a model to load again.
  policies:
    - {type: Pods, value: {{ int .max }}, periodSeconds: 15}
scaleDown:
  stabilizationWindowSeconds: {{ dig "down_delay_s" 300 . | ceil | int }}
{{- end }}

{{/*
Takes (list pools pool). Returns JSON: the labels of the pool's series. `pipeline` is left out if the stage's name is
enough, since heads of release 0.1 have no such label, and an HPA cannot select every pipeline's name.
*/}}
{{- define "omnifleet.seriesLabels" -}}
{{- $own := first (last .).users -}}
{{- $labels := empty $own.stage.pool | ternary (dict "stage" $own.stage.name) (dict "pool" $own.stage.pool) -}}
{{- range first . -}}
{{- $other := (first .users).stage -}}
{{- if and (ne .name (last $).name) (not $own.stage.pool) (eq ($other.pool | default $other.name) $own.stage.name) -}}
{{- $_ := set $labels "pipeline" $own.pipeline.name -}}
{{- end -}}
{{- end -}}
{{ toJson $labels }}
{{- end }}

{{- $heads := include "omnifleet.name" (list . "head") }}
{{- $keda := .Values.autoscaling.keda }}
{{- $pools := (include "omnifleet.fleet" . | fromJson).pools }}
{{- range $pool := $pools }}
{{- with $pool.size.autoscale }}
{{- $name := $pool.name }}
{{- $series := include "omnifleet.seriesLabels" (list $pools $pool) | fromJson }}
{{- $isKeda := eq $.Values.autoscaling.kind "keda" }}
---
apiVersion: {{ $isKeda | ternary "keda.sh/v1alpha1" "autoscaling/v2" }}
kind: {{ $isKeda | ternary "ScaledObject" "HorizontalPodAutoscaler" }}
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" (list $ "replica" $pool) | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  {{- if $isKeda }}
  minReplicaCount: {{ dig "min" 1 . | int }}
  maxReplicaCount: {{ int .max }}
  pollingInterval: {{ int $keda.pollingSeconds }}
  cooldownPeriod: {{ dig "down_delay_s" 300 . | ceil | int }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- include "omnifleet.scalingBehavior" . | nindent 8 }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      {{- $matchers := printf "namespace=%q,service=%q" $.Release.Namespace $heads }}
      {{- range $label, $value := $series }}{{ $matchers = printf "%s,%s=%q" $matchers $label $value }}{{ end }}
      {{- $query := printf "sum(omnifleet_replicas_needed{%s})" $matchers }}
      {{- /* A missing series means that no head is scraped, and must not be read as no work. */}}
      {{- $metadata := dict "serverAddress" $keda.prometheusUrl "query" $query "threshold" "1" "activationThreshold" "0" "ignoreNullValues" "false" }}
      metadata: {{- mergeOverwrite $metadata $keda.triggerMetadata | toYaml | nindent 8 }}
      {{- with $keda.authenticationRef }}
      authenticationRef: {{- toYaml . | nindent 8 }}
      {{- end }}
  {{- else }}
  minReplicas: {{ dig "min" 1 . | int }}
  maxReplicas: {{ int .max }}
  behavior: {{- include "omnifleet.scalingBehavior" . | nindent 4 }}
  metrics:
    - type: External
      external:
        metric:
          name: omnifleet_replicas_needed
          selector:
            matchLabels: {{ set $series "service" $heads | toJson }}
        target: {type: AverageValue, averageValue: "1"}
  {{- end }}
{{- end }}
{{- end }}
