{{/* The credentials of heads, coordinators and replicas: list items for args, volumeMounts and volumes. */}}

{{/*
The Secret's keys that hold cluster secrets, with spaces between them. The first is the one in use. A pod's
template names its keys, so a change of them restarts it, and until then it keeps the secrets it began with.
*/}}
{{- define "omnifleet.clusterSecretKeys" -}}
{{- $secrets := .Values.secrets -}}
{{ list ($secrets.clusterSecretKey | default "cluster-secret") $secrets.secondClusterSecretKey | compact | join " " }}
{{- end }}

{{- define "omnifleet.credentials.args" -}}
- --cluster-secret-file=/etc/omnifleet/secret/cluster-secret
{{- if .Values.secrets.secondClusterSecretKey }}
- --second-cluster-secret-file=/etc/omnifleet/secret/second-cluster-secret
{{- end }}
{{- if .Values.secrets.grpcTlsSecret }}
- --grpc-tls-cert=/etc/omnifleet/grpc-tls/tls.crt
- --grpc-tls-key=/etc/omnifleet/grpc-tls/tls.key
- --grpc-tls-ca=/etc/omnifleet/grpc-tls/ca.crt
{{- end }}
{{- end }}

{{- define "omnifleet.credentials.mounts" -}}
- {name: cluster-secret, mountPath: /etc/omnifleet/secret, readOnly: true}
{{- if .Values.secrets.grpcTlsSecret }}
- {name: grpc-tls, mountPath: /etc/omnifleet/grpc-tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "omnifleet.credentials.volumes" -}}
- name: cluster-secret
  secret:
    secretName: {{ include "omnifleet.secretName" . | quote }}
    defaultMode: 0440
    items:
      - {key: {{ include "omnifleet.clusterSecretKeys" . | splitList " " | first }}, path: cluster-secret}
      {{- with .Values.secrets.secondClusterSecretKey }}
      - {key: {{ . }}, path: second-cluster-secret}
      {{- end }}
{{- with .Values.secrets.grpcTlsSecret }}
- name: grpc-tls
  secret: {secretName: {{ quote . }}, defaultMode: 0440}
{{- end }}
{{- end }}
