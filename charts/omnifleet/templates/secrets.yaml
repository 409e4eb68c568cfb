{{- /* Each is generated once. An upgrade reads it back from the cluster. */ -}}

{{- if not .Values.secrets.existingSecret }}
{{- $name := include "omnifleet.secretName" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" (list .) | nindent 4 }}
data:
  {{- range list "cluster-secret" "api-key" "admin-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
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
