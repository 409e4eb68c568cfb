{{/*
A pod carries its pipelines and `files` in its annotations, and mounts those. They are then part of its ReplicaSet,
so an old pod that is restarted or replaced comes back as its own version, whatever Helm has changed or deleted.
*/}}

{{/* Takes the index of a pipeline in a pod. */}}
{{- define "omnifleet.pipelineFile" -}}
pipeline{{ if . }}-{{ add1 . }}{{ end }}.yaml
{{- end }}

{{/* The name of a ConfigMap for `files`, or empty if they fit in annotations, which hold 256 KiB in all. */}}
{{- define "omnifleet.largeFiles" -}}
{{- $files := toJson .Values.files -}}
{{- if gt (len $files) 131072 }}{{ include "omnifleet.name" (list . (printf "files-%s" (sha256sum $files | trunc 10))) }}{{ end -}}
{{- end }}

{{/* Takes (list $ pipelines). Returns JSON: {annotations, volume}. */}}
{{- define "omnifleet.files" -}}
{{- $large := include "omnifleet.largeFiles" (first .) -}}
{{- $files := empty $large | ternary (deepCopy (first .).Values.files) dict -}}
{{- range $index, $pipeline := last . -}}
{{- $_ := set $files (include "omnifleet.pipelineFile" $index) (printf "%s\n" (toYaml $pipeline)) -}}
{{- end -}}
{{- $annotations := dict }}{{ $items := list -}}
{{- range $name, $content := $files -}}
{{- $key := printf "omnifleet/file-%d" (len $items) -}}
{{- $_ := set $annotations $key $content -}}
{{- $items = append $items (dict "path" $name "fieldRef" (dict "fieldPath" (printf "metadata.annotations['%s']" $key))) -}}
{{- end -}}
{{- $sources := list (dict "downwardAPI" (dict "items" $items)) -}}
{{- with $large }}{{ $sources = append $sources (dict "configMap" (dict "name" .)) }}{{ end -}}
{{ dict "annotations" $annotations "volume" (dict "name" "pipeline" "projected" (dict "sources" $sources)) | toJson }}
{{- end }}
