{{- define "omnifleet.head.own" -}}
{{- $head := .Values.head -}}
{{- $secret := include "omnifleet.secretName" . -}}
{{- /* Probes never use /ready. An empty stage or a lost coordinator is not the head's fault, and the head must keep taking the requests that scale a stage up from zero. */ -}}
{{- $probe := printf "httpGet: {path: /health, port: http, scheme: %s}" (empty $head.tls.secret | ternary "HTTP" "HTTPS") -}}
{{- if $head.tls.mutual }}{{ $probe = "tcpSocket: {port: http}" }}{{ end -}}
{{- $fleet := include "omnifleet.fleet" . | fromJson -}}
{{- $files := include "omnifleet.files" (list . $fleet.pipelines) | fromJson -}}
{{- $longestLoad := 0 -}}
{{- range $fleet.pools }}{{ $longestLoad = max $longestLoad .settings.loadTimeoutSeconds }}{{ end -}}
{{- /* `helm upgrade --reuse-values` from an older chart has neither of these. */ -}}
{{- $rollout := .Values.rollout | default dict -}}
{{- $tenants := .Values.tenants | default dict -}}
container:
  command: [omni-head, serve]
  args:
    {{- range $index, $_ := $fleet.pipelines }}
    - /etc/omnifleet/pipeline/{{ include "omnifleet.pipelineFile" $index }}
    {{- end }}
    - --apply
    - --apply-trial={{ dig "trialSeconds" 30 $rollout | int }}
    # As a Deployment's deadline does, this includes ten minutes to get a node and pull the image.
    - --apply-timeout={{ add $longestLoad 600 }}
    {{- with $rollout.canaryPercent }}
    - --apply-canary={{ . }}%
    {{- end }}
    {{- if $tenants.existingSecret }}
    - --tenants=/etc/omnifleet/tenants/tenants.yaml
    {{- end }}
    - {{ printf "--host=%s" $head.host | quote }}
    - --port=8000
    - --worker-backend=none
    - --coordinator={{ include "omnifleet.coordinatorAddress" . }}
    - --drain-grace={{ int $head.drainSeconds }}
    {{- include "omnifleet.credentials.args" . | nindent 4 }}
    {{- if $head.tls.secret }}
    - --tls-cert=/etc/omnifleet/tls/tls.crt
    - --tls-key=/etc/omnifleet/tls/tls.key
    {{- end }}
    {{- if $head.tls.mutual }}
    - --tls-client-ca=/etc/omnifleet/tls/ca.crt
    {{- end }}
  env:
    {{- include "omnifleet.store.env" . | nindent 4 }}
    - name: OMNI_ADMIN_KEY
      valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: admin-key}}
    {{- if .Values.secrets.requireApiKey }}
    - name: OMNI_API_KEY
      valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: api-key}}
    {{- end }}
  ports:
    - {name: http, containerPort: 8000}
  startupProbe: { {{ $probe }}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
  readinessProbe: { {{ $probe }}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
  livenessProbe: { {{ $probe }}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
  {{- with int $head.preStopSeconds }}
  lifecycle:
    preStop: {sleep: {seconds: {{ . }}}}
  {{- end }}
  volumeMounts:
    - {name: pipeline, mountPath: /etc/omnifleet/pipeline, readOnly: true}
    {{- include "omnifleet.credentials.mounts" . | nindent 4 }}
    {{- if $head.tls.secret }}
    - {name: tls, mountPath: /etc/omnifleet/tls, readOnly: true}
    {{- end }}
    {{- if $tenants.existingSecret }}
    # With no subPath, so that heads see each edit.
    - {name: tenants, mountPath: /etc/omnifleet/tenants, readOnly: true}
    {{- end }}
volumes:
  - {{ toJson $files.volume }}
  {{- with $tenants.existingSecret }}
  - name: tenants
    secret:
      secretName: {{ quote . }}
      defaultMode: 0440
      items: [{key: {{ $tenants.key | default "tenants.yaml" | quote }}, path: tenants.yaml}]
  {{- end }}
  {{- include "omnifleet.credentials.volumes" . | nindent 2 }}
  {{- with $head.tls.secret }}
  - name: tls
    secret: {secretName: {{ quote . }}, defaultMode: 0440}
  {{- end }}
grace: {{ add $head.preStopSeconds $head.drainSeconds 10 }}
annotations: {{ toJson $files.annotations }}
{{- end }}

{{- $name := include "omnifleet.name" (list . "head") }}
{{- $who := list . "head" }}
{{- $head := .Values.head }}
{{- $own := include "omnifleet.head.own" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" $who | nindent 4 }}
spec:
  replicas: {{ int $head.replicas }}
  minReadySeconds: {{ int $head.minReadySeconds }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "omnifleet.selector" $who | nindent 6 }}
  template: {{- include "omnifleet.pod" (dict "root" . "who" $who "settings" $head "own" $own) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" $who | nindent 4 }}
  {{- with $head.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $head.service.type }}
  selector: {{- include "omnifleet.selector" $who | nindent 4 }}
  ports:
    - name: http
      port: {{ int $head.service.port }}
      targetPort: http
      appProtocol: {{ empty $head.tls.secret | ternary "http" "https" }}
---
{{ include "omnifleet.disruptionBudget" (list . $name $who $head) }}
