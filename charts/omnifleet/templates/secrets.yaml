{{- /* Each is generated once. An upgrade reads it back from the cluster. */ -}}

{{- $keys := include "omnifleet.clusterSecretKeys" . | splitList " " }}
{{- if ne (len $keys) (len (uniq $keys)) }}
{{- fail (printf "secrets.clusterSecretKey and secrets.secondClusterSecretKey are both %s; one must name the old secret, and the other the new one" (first $keys)) }}
{{- end }}

{{- if not .Values.secrets.existingSecret }}
{{- $name := include "omnifleet.secretName" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- if and $kept (not (hasKey $kept (first $keys))) }}
{{- fail (printf "secrets.clusterSecretKey is %s, but the Secret %s has only %s; name the key that is in use, and add a new one as secrets.secondClusterSecretKey first" (first $keys) $name (keys $kept | sortAlpha | join ", ")) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" (list .) | nindent 4 }}
data:
  {{- range concat $keys (list "api-key" "admin-key") }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}

{{- /*
Two pods work together if each accepts the secret that the other uses. A release that never changes its
secret skips this check, and so needs no right to list pods.
*/}}
{{- if ne (join " " $keys) "cluster-secret" }}
{{- range $pod := (lookup "v1" "Pod" .Release.Namespace "").items }}
{{- if not (has (dig "status" "phase" "" $pod) (list "Succeeded" "Failed")) }}
{{- range $pod.spec.volumes }}
{{- if and (eq .name "cluster-secret") (eq (dig "metadata" "labels" "app.kubernetes.io/instance" "" $pod) $.Release.Name) }}
{{- $theirs := list }}
{{- range .secret.items }}{{ $theirs = append $theirs .key }}{{ end }}
{{- if not (and (has (first $keys) $theirs) (has (first $theirs) $keys)) }}
{{- fail (printf "pod %s has the cluster secrets %v, and could not work with pods that have %v; change the secret one phase at a time, and wait until the last phase's pods have gone" $pod.metadata.name $theirs $keys) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if and .Values.etcd.bundled (not .Values.etcd.tlsSecret) }}
{{- $name := include "omnifleet.etcdSecretName" . }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" (list . "etcd") | nindent 4 }}
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $ca := genCA "omnifleet etcd CA" 3650 }}
  {{- $hosts := append (include "omnifleet.etcdHosts" . | splitList " ") "localhost" }}
  {{- $certificate := genSignedCert "omnifleet etcd" nil $hosts 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}
