{{- /* The checks of a placement that values.schema.json cannot make. A server repeats them when it starts. */}}
{{- range $name, $placement := .Values.placements }}
  {{- $withoutPools := list $placement.serving }}
  {{- if eq $name "utility" }}{{ $withoutPools = list $placement $placement.training $placement.serving }}{{ end }}
  {{- range $section := compact $withoutPools }}
    {{- range keys (pick $section "nodes" "samplerGpus" "samplerReplicas" "alwaysShard") }}
      {{- fail (printf "placements.%s: %s is for training pools, so not for serving or utility." $name .) }}
    {{- end }}
  {{- end }}
  {{- $pool := include "tunery.pool" $placement | fromJson }}
  {{- $count := mul $pool.nodes (max 1 $pool.gpus) }}
  {{- $samplers := int $pool.samplerGpus }}
  {{- if ge $samplers $count }}
    {{- fail (printf "placements.%s: samplerGpus must be fewer than all %d GPUs, so that the learner has one." $name $count) }}
  {{- end }}
  {{- if and $pool.samplerReplicas (or (not $samplers) (mod $samplers (max 1 $pool.samplerReplicas))) }}
    {{- fail (printf "placements.%s: samplerGpus must be set to a multiple of samplerReplicas." $name) }}
  {{- end }}
{{- end }}
