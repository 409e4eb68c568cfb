{{/*
The template of every pod. Takes a dict of:
  root
  who        the argument of omnifleet.selector
  settings   its section of the values
  own        YAML, with what is particular to the component:
    container  this template adds to its args, env and volumeMounts
    volumes
    grace      seconds from the request to stop until SIGKILL
    annotations
*/}}
{{- define "omnifleet.pod" -}}
{{- $values := .root.Values -}}
{{- $settings := .settings -}}
{{- $own := fromYaml .own -}}
{{- with $own.Error }}{{ fail . }}{{ end -}}
{{- $selector := include "omnifleet.selector" .who | fromYaml -}}
{{- $annotations := merge dict ($own.annotations | default dict) ($settings.podAnnotations | default dict) -}}
metadata:
  labels: {{- merge dict $selector ($settings.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  # Otherwise a Service called "omni" would set OMNI_PORT.
  enableServiceLinks: false
  # Process 1 would ignore a SIGTERM that comes before its handler is set, and would have to reap orphans.
  shareProcessNamespace: true
  terminationGracePeriodSeconds: {{ int $own.grace }}
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- with $values.images.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $key := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
  {{- with get $settings $key }}
  {{- dict $key . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- if not (hasKey $settings "topologySpreadConstraints") }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- toYaml $selector | nindent 10 }}
  {{- end }}
  containers:
    - name: {{ index .who 1 }}
      image: {{ include "omnifleet.image" (list .root $settings.image) | quote }}
      imagePullPolicy: {{ $values.images.pullPolicy }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext: {{- toYaml $values.securityContext | nindent 8 }}
      {{- omit $own.container "args" "env" "volumeMounts" | toYaml | nindent 6 }}
      args: {{- concat $own.container.args ($settings.extraArgs | default list) | toYaml | nindent 8 }}
      {{- $env := $settings.env | default list }}
      {{- $replaced := list }}
      {{- range $env }}{{ $replaced = append $replaced .name }}{{ end }}
      env:
        {{- range append ($own.container.env | default list) (dict "name" "HOME" "value" "/tmp") }}
        {{- if not (has .name $replaced) }}
        {{- list . | toYaml | nindent 8 }}
        {{- end }}
        {{- end }}
        {{- with $env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $settings.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $settings.resources }}
      resources: {{- toYaml . | nindent 8 }}
      {{- end }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- concat $own.container.volumeMounts ($settings.volumeMounts | default list) | toYaml | nindent 8 }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- with concat $own.volumes ($settings.volumes | default list) }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{/* Takes (list $ image). */}}
{{- define "omnifleet.image" -}}
{{- $root := first . -}}
{{- if regexMatch "[/:@]" (last .) -}}
{{ last . }}
{{- else -}}
{{ with $root.Values.images.registry }}{{ trimSuffix "/" . }}/{{ end }}{{ last . }}:{{ $root.Values.images.tag | default $root.Chart.AppVersion }}
{{- end -}}
{{- end }}

{{/* Takes (list $ name who settings). */}}
{{- define "omnifleet.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ index . 1 }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- include "omnifleet.labels" (index . 2) | nindent 4 }}
spec:
  {{- (last .).disruptionBudget | default (dict "maxUnavailable" 1) | toYaml | nindent 2 }}
  # A pod that cannot load its model must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "omnifleet.selector" (index . 2) | nindent 6 }}
{{- end }}
