{{- with include "omnifleet.largeFiles" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" (list $ "files") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # Old pods need it after the upgrade that replaces it.
immutable: true
data: {{ toJson $.Values.files }}
{{- end }}

{{- /* Pods of chart 0.1 mount this one. It stays as it was until an upgrade finds that they are gone. */}}
{{- $name := include "omnifleet.name" (list . "pipeline") }}
{{- with lookup "v1" "ConfigMap" .Release.Namespace $name }}
{{- $isMounted := false }}
{{- range (lookup "v1" "Pod" $.Release.Namespace "").items }}
{{- range .spec.volumes }}{{ if eq (dig "configMap" "name" "" .) $name }}{{ $isMounted = true }}{{ end }}{{ end }}
{{- end }}
{{- if $isMounted }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" (list $) | nindent 4 }}
data: {{ toJson .data }}
{{- end }}
{{- end }}
