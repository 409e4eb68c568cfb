{{/* The Secret with the bundled Valkey's password. */}}
{{- define "omnifleet.valkey.secretName" -}}
{{ .Values.store.passwordSecret | default (include "omnifleet.name" (list . "valkey")) }}
{{- end }}

{{- define "omnifleet.valkey.password" -}}
- name: VALKEY_PASSWORD
  valueFrom: {secretKeyRef: {name: {{ include "omnifleet.valkey.secretName" . | quote }}, key: password}}
{{- end }}

{{/* List items for a head's env. `helm upgrade --reuse-values` from an older chart has no `store`. */}}
{{- define "omnifleet.store.env" -}}
{{- if (.Values.store).bundled -}}
{{ include "omnifleet.valkey.password" . }}
- name: OMNI_STORE
  value: redis://:$(VALKEY_PASSWORD)@{{ include "omnifleet.name" (list . "valkey") }}.{{ .Release.Namespace }}.svc:6379
{{- else if (.Values.store).urlSecret -}}
- name: OMNI_STORE
  valueFrom: {secretKeyRef: {name: {{ quote .Values.store.urlSecret }}, key: url}}
{{- end }}
{{- end }}

{{- define "omnifleet.valkey.own" -}}
container:
  command: [valkey-server]
  args:
    - --bind
    - {{ quote .Values.head.host }}
    - --requirepass
    - $(VALKEY_PASSWORD)
    - --dir
    - /data
    # A change is on disk before a head is told that it is stored.
    - --appendonly
    - "yes"
    - --appendfsync
    - always
    - --save
    - ""
    - --maxmemory
    - {{ quote .Values.store.maxMemory }}
    - --maxmemory-policy
    - noeviction
  env: {{- include "omnifleet.valkey.password" . | nindent 4 }}
  ports:
    - {name: valkey, containerPort: 6379}
  startupProbe: {tcpSocket: {port: valkey}, periodSeconds: 2, failureThreshold: 60}
  readinessProbe: {tcpSocket: {port: valkey}, periodSeconds: 2, timeoutSeconds: 2}
  livenessProbe: {tcpSocket: {port: valkey}, periodSeconds: 10, timeoutSeconds: 5}
  volumeMounts:
    - {name: data, mountPath: /data}
volumes: []
grace: 30
{{- end }}

{{- $store := .Values.store | default dict }}
{{- if and $store.bundled $store.urlSecret }}
{{- fail "store.bundled and store.urlSecret are both set; choose one" }}
{{- end }}
{{- if and $store.passwordSecret (not $store.bundled) }}
{{- fail "store.passwordSecret is for the bundled Valkey; put your own server's password in the URL in store.urlSecret" }}
{{- end }}
{{- if $store.bundled }}
{{- $name := include "omnifleet.name" (list . "valkey") }}
{{- $who := list . "valkey" }}
{{- $own := include "omnifleet.valkey.own" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" $who | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  # The volume holds callers' data, so it is kept after an uninstall.
  selector:
    matchLabels: {{- include "omnifleet.selector" $who | nindent 6 }}
  template: {{- include "omnifleet.pod" (dict "root" . "who" $who "settings" $store "own" $own) | nindent 4 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $store.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $store.storage }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" $who | nindent 4 }}
spec:
  selector: {{- include "omnifleet.selector" $who | nindent 4 }}
  ports:
    - {name: tcp-valkey, port: 6379, targetPort: valkey}
---
{{ include "omnifleet.disruptionBudget" (list . $name $who $store) }}
{{- if not $store.passwordSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" $who | nindent 4 }}
data:
  password: {{ $kept.password | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
{{ include "omnifleet.networkPolicy" $who }}
  ingress:
    - ports: [{port: valkey}]
      from: [{{ include "omnifleet.peer" (list . "head") }}]
{{- end }}
{{- end }}
