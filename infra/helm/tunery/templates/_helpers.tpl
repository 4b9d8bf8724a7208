{{- define "tunery.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "tunery.labels" -}}
app.kubernetes.io/name: tunery
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "tunery.claim" -}}
{{ .Values.modelCache.existingClaim | default (printf "%s-models" (include "tunery.name" .)) }}
{{- end }}

{{/* Takes (list $ rank). A class belongs to the whole cluster, so its name has the namespace. */}}
{{- define "tunery.priorityClass" -}}
{{- $ := index . 0 }}
{{- if $.Values.priorityClasses }}{{ $.Release.Namespace }}-{{ include "tunery.name" $ }}-{{ index . 1 }}{{ end }}
{{- end }}

{{/* Takes a placement. Gives, as JSON, what its training pools get. */}}
{{- define "tunery.pool" -}}
{{- $pool := dict "gpus" 0 "nodes" 1 }}
{{- range list . (.training | default dict) }}
  {{- range $field, $value := . }}{{ $_ := set $pool $field $value }}{{ end }}
{{- end }}
{{- toJson $pool }}
{{- end }}

{{/* Is empty unless a training pool's replica can have several pods. */}}
{{- define "tunery.hasGroups" -}}
{{- range .Values.placements }}
  {{- if gt (int (include "tunery.pool" . | fromJson).nodes) 1 }}true{{ end }}
{{- end }}
{{- end }}

{{/* TUNERY_KUBERNETES. */}}
{{- define "tunery.cluster" -}}
{{- $roles := dict }}
{{- range $role, $given := .Values.roles }}
  {{- $class := $given.priorityClassName | default (include "tunery.priorityClass" (list $ (eq $role "serving" | ternary "serving" "training"))) }}
  {{- $_ := set $roles $role (dict "labels" $given.labels "priorityClassName" $class) }}
{{- end }}
{{- $cluster := dict
  "namespace" .Release.Namespace
  "installation" .Release.Name
  "image" .Values.images.workload
  "imagePullPolicy" .Values.images.pullPolicy
  "imagePullSecrets" .Values.images.pullSecrets
  "python" .Values.images.python
  "serviceAccountName" (printf "%s-unprivileged" (include "tunery.name" .))
  "modelCacheClaim" (include "tunery.claim" .)
  "compileCache" "/models/compiled"
  "graceSeconds" .Values.workloads.graceSeconds
  "env" .Values.workloads.env
  "volumes" .Values.extraVolumes
  "volumeMounts" .Values.extraVolumeMounts
  "placements" .Values.placements
  "roles" $roles }}
{{- if include "tunery.hasGroups" . }}
  {{- $_ := set $cluster "gatherSeconds" .Values.workloads.gatherSeconds }}
  {{- $_ := set $cluster "networkPolicies" .Values.networkPolicies.enabled }}
{{- end }}
{{- toJson $cluster }}
{{- end }}

{{- define "tunery.podDefaults" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.images.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "tunery.containerDefaults" -}}
image: {{ .Values.images.server | quote }}
imagePullPolicy: {{ .Values.images.pullPolicy }}
command: [{{ .Values.images.python | quote }}, -P, -m, tunery]
workingDir: /tmp
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
