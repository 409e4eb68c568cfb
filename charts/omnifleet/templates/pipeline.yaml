apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "omnifleet.name" (list . "pipeline") }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" (list .) | nindent 4 }}
data:
  pipeline.yaml: | {{- toYaml .Values.pipeline | nindent 4 }}
  {{- range $name, $content := .Values.files }}
  {{ quote $name }}: {{ toJson $content }}
  {{- end }}
