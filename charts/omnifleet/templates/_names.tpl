{{/*
Takes (list $ part). A name that has to be changed or cut ends in a hash, so that names stay distinct.
52 characters leave room for what a StatefulSet and KEDA add.
*/}}
{{- define "omnifleet.name" -}}
{{- $wanted := printf "%s-%s" (first .).Release.Name (last .) -}}
{{- $name := regexReplaceAll "[^a-z0-9]+" (lower $wanted) "-" | trimSuffix "-" -}}
{{- if and (eq $name $wanted) (le (len $name) 52) -}}
{{ $name }}
{{- else -}}
{{ trunc 45 $name | trimSuffix "-" }}-{{ sha256sum $wanted | trunc 6 }}
{{- end -}}
{{- end }}

{{/* Takes (list $), (list $ component) or (list $ "replica" pool). */}}
{{- define "omnifleet.selector" -}}
app.kubernetes.io/name: omnifleet
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- if gt (len .) 1 }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}
{{- if gt (len .) 2 }}
{{- $id := (last .).id }}
omnifleet/stage: {{ regexMatch "^[A-Za-z]([\\w.-]{0,61}[A-Za-z0-9])?$" $id | ternary $id (sha256sum $id | trunc 12) | quote }}
{{- end }}
{{- end }}

{{/* Takes the same arguments. Not for pods, since a new chart version alone must not restart them. */}}
{{- define "omnifleet.labels" -}}
{{- $root := first . -}}
{{ include "omnifleet.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "omnifleet.secretName" -}}
{{ .Values.secrets.existingSecret | default (include "omnifleet.name" (list . "keys")) }}
{{- end }}

{{/* The name of etcd's TLS Secret, or empty if there is none. */}}
{{- define "omnifleet.etcdSecretName" -}}
{{ .Values.etcd.tlsSecret | default (.Values.etcd.bundled | ternary (include "omnifleet.name" (list . "etcd-tls")) "") }}
{{- end }}

{{- define "omnifleet.coordinatorAddress" -}}
{{ include "omnifleet.name" (list . "coordinator") }}.{{ .Release.Namespace }}.svc:50051
{{- end }}

{{/* The host names of the bundled etcd's members, with spaces between them. */}}
{{- define "omnifleet.etcdHosts" -}}
{{- $name := include "omnifleet.name" (list . "etcd") -}}
{{- range until 3 }}{{ if . }} {{ end }}{{ $name }}-{{ . }}.{{ $name }}.{{ $.Release.Namespace }}.svc{{ end -}}
{{- end }}
