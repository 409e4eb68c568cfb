{{- $monitor := .Values.metrics.serviceMonitor }}
{{- if $monitor.enabled }}
# Only so that Prometheus finds the replicas. Heads learn of them from a coordinator.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "omnifleet.name" (list . "replicas") }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" (list . "replica") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "omnifleet.selector" (list . "replica") | nindent 4 }}
  ports:
    - {name: http-health, port: 8080, targetPort: health}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "omnifleet.name" (list . "metrics") }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge dict $monitor.labels (include "omnifleet.labels" (list .) | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "omnifleet.selector" (list .) | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitor.interval }}
      {{- if .Values.head.tls.secret }}
      scheme: https
      tlsConfig: {{- toYaml $monitor.tlsConfig | nindent 8 }}
      {{- end }}
    - port: http-health
      path: /metrics
      interval: {{ $monitor.interval }}
{{- end }}
