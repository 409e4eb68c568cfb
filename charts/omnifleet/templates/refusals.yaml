{{- /* Renders nothing. Refuses combinations of values, which values.schema.json cannot check. */ -}}

{{- $etcd := .Values.etcd }}
{{- if and $etcd.bundled $etcd.endpoints }}
{{- fail "etcd.bundled and etcd.endpoints are both set; choose one" }}
{{- end }}
{{- if and (gt (int .Values.coordinator.replicas) 1) (not $etcd.bundled) (not $etcd.endpoints) }}
{{- fail (printf "coordinator.replicas is %d, and without etcd each would know only some of the replicas; set etcd.bundled=true or etcd.endpoints" (int .Values.coordinator.replicas)) }}
{{- end }}
{{- range $etcd.endpoints }}
{{- if and $etcd.tlsSecret (hasPrefix "http://" .) }}
{{- fail (printf "etcd.tlsSecret is set, but etcd.endpoints has %s; use https://" .) }}
{{- end }}
{{- end }}
{{- if and $etcd.prefix (not $etcd.bundled) (not $etcd.endpoints) }}
{{- fail "etcd.prefix is set, but there is no etcd; set etcd.bundled=true or etcd.endpoints" }}
{{- end }}
{{- if and $etcd.bundled (not $etcd.clientCertificate) }}
{{- fail "etcd.clientCertificate is false, but the bundled etcd admits no client without one" }}
{{- end }}

{{- if and .Values.head.tls.mutual (not .Values.head.tls.secret) }}
{{- fail "head.tls.mutual needs head.tls.secret, with tls.crt, tls.key and ca.crt" }}
{{- end }}
{{- $monitor := .Values.metrics.serviceMonitor }}
{{- if and .Values.head.tls.secret $monitor.enabled (not $monitor.tlsConfig) }}
{{- fail "the heads serve HTTPS, so Prometheus needs metrics.serviceMonitor.tlsConfig to scrape them" }}
{{- end }}
{{- if and (eq .Values.autoscaling.kind "keda") (not .Values.autoscaling.keda.prometheusUrl) }}
{{- fail "autoscaling.kind is keda, so set autoscaling.keda.prometheusUrl to a Prometheus that scrapes the heads" }}
{{- end }}

{{- range $key, $pipeline := .Values.pipelines }}
{{- if and ($pipeline).name (ne $pipeline.name $key) }}
{{- fail (printf "pipelines.%s has the name %q; its key is its name" $key $pipeline.name) }}
{{- end }}
{{- end }}

{{- $pipelineNames := list }}
{{- range $index, $pipeline := include "omnifleet.givenPipelines" . | fromJsonArray }}
{{- if has $pipeline.name $pipelineNames }}
{{- fail (printf "pipeline and pipelines both have %q; keep it in one" $pipeline.name) }}
{{- end }}
{{- $pipelineNames = append $pipelineNames $pipeline.name }}
{{- $file := include "omnifleet.pipelineFile" $index }}
{{- if hasKey $.Values.files $file }}
{{- fail (printf "files: %s is written from the value `pipeline` or `pipelines`; put the pipeline there" $file) }}
{{- end }}
{{- $names := list }}
{{- range $stage := $pipeline.stages }}
{{- $place := printf "pipeline %q: stage %q" $pipeline.name $stage.name }}
{{- if has $stage.name $names }}
{{- fail (printf "%s: another stage has this name" $place) }}
{{- end }}
{{- $names = append $names $stage.name }}
{{- if not (kindIs "invalid" $stage.devices) }}
{{- fail (printf "%s: Kubernetes chooses a pod's GPUs; replace devices with num_gpus" $place) }}
{{- end }}
{{- if ne (float64 $stage.num_gpus) (ceil $stage.num_gpus) }}
{{- fail (printf "%s: num_gpus is %v, but Kubernetes gives out whole GPUs; for a share, set stages.%s.gpuResource to a MIG or time-sliced resource" $place $stage.num_gpus $stage.name) }}
{{- end }}
{{- with $stage.autoscale }}
{{- $min := int (dig "min" 1 .) }}
{{- if not $.Values.autoscaling.kind }}
{{- fail (printf "%s has autoscale, but nothing would act on it; set autoscaling.kind to hpa or keda" $place) }}
{{- end }}
{{- if gt $min (int .max) }}
{{- fail (printf "%s: autoscale: min (%d) is above max (%d)" $place $min (int .max)) }}
{{- end }}
{{- if eq $.Values.autoscaling.kind "hpa" }}
{{- if eq $min 0 }}
{{- fail (printf "%s: autoscale: an HPA does not scale to zero; set min to 1, or autoscaling.kind to keda" $place) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- $pools := (include "omnifleet.fleet" . | fromJson).pools }}
{{- $known := list }}
{{- range $index, $pool := $pools }}
{{- $user := first $pool.users }}
{{- $place := printf "pipeline %q: stage %q" $user.pipeline.name $user.stage.name }}
{{- $known = concat $known $pool.names }}
{{- range slice $pools 0 $index }}
{{- if or (eq .name $pool.name) (eq .id $pool.id) }}
{{- fail (printf "%s: its Deployment would have the name or labels of the one for stage %q of %q; rename either stage" $place (first .users).stage.name (first .users).pipeline.name) }}
{{- end }}
{{- end }}
{{- if and $pool.size.autoscale (eq $.Values.autoscaling.kind "hpa") }}
{{- range include "omnifleet.seriesLabels" (list $pools $pool) | fromJson }}
{{- if not (regexMatch "^[A-Za-z0-9]([\\w.-]{0,61}[A-Za-z0-9])?$" .) }}
{{- fail (printf "%s: an HPA selects its metric by this name, %q, which must be ASCII with no slash, and begin and end with a letter or digit" $place .) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $_ := .Values.stages }}
{{- if not (has $name $known) }}
{{- fail (printf "stages.%s: there is no such stage or pool; there are %s" $name (uniq $known | join ", ")) }}
{{- end }}
{{- end }}
