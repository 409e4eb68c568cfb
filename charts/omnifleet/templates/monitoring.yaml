{{- $labels := include "omnifleet.labels" (list .) | fromYaml }}
{{- if .Values.metrics.alerts.enabled }}
{{- $ours := printf "namespace=%q, service=%q" .Release.Namespace (include "omnifleet.name" (list . "head")) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "omnifleet.name" (list . "alerts") }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge dict .Values.metrics.alerts.labels $labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | replace "service=~\".*\"" $ours | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "omnifleet.name" (list . "dashboard") }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge dict .Values.metrics.dashboard.labels $labels | toYaml | nindent 4 }}
data:
  omnifleet.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
