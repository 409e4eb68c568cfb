{{/*
Reads the values into pipelines and pools. A pool is the replicas of one Deployment: one stage's, or those of all
stages that name the same `pool`. These templates return JSON.
*/}}

{{/* `pipeline`, and then each of `pipelines`, as they were given. */}}
{{- define "omnifleet.givenPipelines" -}}
{{- $given := list -}}
{{- range $name, $pipeline := .Values.pipelines -}}
{{- if $pipeline }}{{ $given = append $given (merge (deepCopy $pipeline) (dict "name" $name)) }}{{ end -}}
{{- end -}}
{{- $default := dict "name" "synthetic" "stages" (list (dict "name" "synthetic" "engine" "synthetic")) -}}
{{- with .Values.pipeline -}}
{{- if not (and $given (deepEqual . $default)) }}{{ $given = prepend $given . }}{{ end -}}
{{- end -}}
{{ $given | default nil | required "there is no pipeline; set `pipeline` or `pipelines`" | toJson }}
{{- end }}

{{/*
{pipelines, pools}. The pipelines have every key filled in that heads and replicas must read alike. A pool has:
  id        STAGE for a stage of `pipeline`, PIPELINE.STAGE for one of `pipelines`, or pool.POOL
  name      of its Deployment
  users     a {pipeline, stage} for each stage that it serves. Its replicas load the first
  settings  stageDefaults, with its entries of `stages`
  size      its num_replicas and autoscale
*/}}
{{- define "omnifleet.fleet" -}}
{{- $pipelines := include "omnifleet.givenPipelines" . | fromJsonArray -}}
{{- $pools := dict -}}
{{- range $pipeline := $pipelines -}}
{{- range $stage := $pipeline.stages -}}
{{- $key := $stage.pool | default (printf "%s/%s" $pipeline.name $stage.name) -}}
{{- if not (hasKey $pools $key) -}}
{{- $id := $stage.name }}{{ $name := printf "stage-%s" $stage.name -}}
{{- if $stage.pool -}}
{{- $id = printf "pool.%s" $stage.pool }}{{ $name = printf "pool-%s" $stage.pool -}}
{{- else if get ($.Values.pipelines | default dict) $pipeline.name -}}
{{- $id = printf "%s.%s" $pipeline.name $stage.name }}{{ $name = printf "stage-%s-%s" $pipeline.name $stage.name -}}
{{- end -}}
{{- $_ := set $pools $key (dict "id" $id "name" (include "omnifleet.name" (list $ $name)) "users" list) -}}
{{- end -}}
{{- $pool := get $pools $key -}}
{{- $_ := set $pool "users" (append $pool.users (dict "pipeline" $pipeline "stage" $stage)) -}}
{{- end -}}
{{- end -}}
{{- $listed := list -}}
{{- range $pool := $pools -}}
{{- range $step := list "settings" "overrides" "sharedKeys" "size" "version" -}}
{{- include (printf "omnifleet.pool.%s" $step) (list $ $pool) -}}
{{- end -}}
{{- $listed = append $listed $pool -}}
{{- end -}}
{{ dict "pipelines" $pipelines "pools" $listed | toJson }}
{{- end }}

{{/* Each of the next five takes (list $ pool), and changes the pool or its stages in place. */}}

{{/* A more specific name in `stages` wins. */}}
{{- define "omnifleet.pool.settings" -}}
{{- $values := (first .).Values }}{{ $pool := last . -}}
{{- $names := list -}}
{{- range $pool.users }}{{ $names = append $names .stage.name }}{{ end -}}
{{- range $pool.users }}{{ $names = append $names (printf "%s/%s" .pipeline.name .stage.name) }}{{ end -}}
{{- with (first $pool.users).stage.pool }}{{ $names = append $names . }}{{ end -}}
{{- $settings := deepCopy $values.stageDefaults -}}
{{- range $names -}}
{{- range $key, $value := get $values.stages . | default dict }}{{ $_ := set $settings $key $value }}{{ end -}}
{{- end -}}
{{- $_ := set $pool "settings" $settings }}{{ $_ = set $pool "names" $names -}}
{{- end }}

{{/* --stage-overrides on only one side would give the other side a different version, so both get them in the file. */}}
{{- define "omnifleet.pool.overrides" -}}
{{- $pool := last . -}}
{{- range $settings := list (first .).Values.head $pool.settings -}}
{{- $overrides := "{}" }}{{ $previous := "" -}}
{{- range $settings.env }}{{ if and (eq .name "OMNI_STAGE_OVERRIDES") .value }}{{ $overrides = .value }}{{ end }}{{ end -}}
{{- range $settings.extraArgs -}}
{{- if or (eq $previous "--stage-overrides") (hasPrefix "--stage-overrides=" .) -}}
{{- $overrides = trimPrefix "--stage-overrides=" . -}}
{{- end -}}
{{- $previous = . -}}
{{- end -}}
{{- range $name, $changes := mustFromJson $overrides -}}
{{- range $user := $pool.users -}}
{{- $names := list $user.stage.name $user.stage.pool (printf "%s/%s" $user.pipeline.name $user.stage.name) -}}
{{- range $index, $stage := $user.pipeline.stages -}}
{{- if eq $stage.name $user.stage.name }}{{ $names = append $names (toString $index) }}{{ end -}}
{{- end -}}
{{- if has $name $names }}{{ $_ := mergeOverwrite $user.stage (deepCopy $changes) }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* A shared pool's replicas read one pipeline, so each of its stages gets the keys that any of them sets. */}}
{{- define "omnifleet.pool.sharedKeys" -}}
{{- $pool := last . }}{{ $first := first $pool.users -}}
{{- if $first.stage.pool -}}
{{- range $key := list "engine" "model" "revision" "engine_args" "version" -}}
{{- range $pool.users -}}
{{- if ne (get .stage $key | default "" | toJson) (get $first.stage $key | default "" | toJson) -}}
{{- include "omnifleet.pool.disagreement" (list $key . $first) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $inherited := list "shm_threshold_bytes" "max_pinned_mib" "cold_start_timeout_s" "stall_timeout_s" "drain_grace_s" -}}
{{- range $key := concat $inherited (list "max_concurrency" "max_output_mib" "playback" "num_gpus" "num_cpus") -}}
{{- $setter := dict }}{{ $agreed := "" -}}
{{- range $pool.users -}}
{{- $value := index .stage $key -}}
{{- if and (kindIs "invalid" $value) (has $key $inherited) }}{{ $value = index .pipeline $key }}{{ end -}}
{{- if not (kindIs "invalid" $value) -}}
{{- if and $setter (ne (toJson $value) (toJson $agreed)) }}{{ include "omnifleet.pool.disagreement" (list $key . $setter) }}{{ end -}}
{{- $setter = . }}{{ $agreed = $value -}}
{{- end -}}
{{- end -}}
{{- if $setter }}{{ range $pool.users }}{{ $_ := set .stage $key $agreed }}{{ end }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* The stage that may have the most replicas decides. Heads get only what they use of it, so that a new count restarts none. */}}
{{- define "omnifleet.pool.size" -}}
{{- $pool := last . }}{{ $most := -1 -}}
{{- range $pool.users -}}
{{- $count := kindIs "invalid" .stage.num_replicas | ternary 1 (int .stage.num_replicas) -}}
{{- $highest := (.stage.autoscale).max | default $count | int -}}
{{- if gt $highest $most -}}
{{- $most = $highest }}{{ $_ := set $pool "size" (dict "num_replicas" $count "autoscale" .stage.autoscale) -}}
{{- end -}}
{{- end -}}
{{- range $user := $pool.users -}}
{{- $_ := unset (unset $user.stage "num_replicas") "autoscale" -}}
{{- with $pool.size.autoscale }}{{ $_ = set $user.stage "autoscale" . }}{{ end -}}
{{- end -}}
{{- end }}

{{/* Heads cannot see a pod's image, environment or data files, though a change of any may change its answers. */}}
{{- define "omnifleet.pool.version" -}}
{{- $root := first . }}{{ $pool := last . -}}
{{- $data := dict -}}
{{- range $name, $content := $root.Values.files }}{{ if not (hasSuffix ".py" $name) }}{{ $_ := set $data $name $content }}{{ end }}{{ end -}}
{{- $parts := list (first $pool.users).stage.version (include "omnifleet.image" (list $root $pool.settings.image)) -}}
{{- with list $pool.settings.env $pool.settings.envFrom $data | compact }}{{ $parts = append $parts (toJson . | sha256sum | trunc 8) }}{{ end -}}
{{- range $pool.users }}{{ $_ := set .stage "version" (compact $parts | join " ") }}{{ end -}}
{{- end }}

{{/* Takes (list key user user). */}}
{{- define "omnifleet.pool.disagreement" -}}
{{- $one := index . 1 }}{{ $other := last . -}}
{{- fail (printf "pool %q: stage %q of %q and stage %q of %q disagree on %s" $one.stage.pool $other.stage.name $other.pipeline.name $one.stage.name $one.pipeline.name (first .)) -}}
{{- end }}

{{/*
Takes a pool's user. Its pipeline, with only what a replica uses, so that no other change restarts it: its own
stage, how the others are joined to it, and for a prefill stage, its decode stage's parameters.
*/}}
{{- define "omnifleet.replicasPipeline" -}}
{{- $own := .stage }}{{ $stages := list -}}
{{- range .pipeline.stages -}}
{{- if or (eq .name $own.name) (and (eq (toString $own.task) "prefill") (eq (toString .task) "decode")) -}}
{{- $stages = append $stages (omit . "num_replicas" "autoscale") -}}
{{- else -}}
{{- $stages = append $stages (pick . "name" "engine" "task" "inputs" "transports" "accepts" "produces" "final_output_type" "playback") -}}
{{- end -}}
{{- end -}}
{{ set (omit .pipeline "aliases") "stages" $stages | toJson }}
{{- end }}
