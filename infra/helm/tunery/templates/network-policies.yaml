{{- if .Values.networkPolicies.enabled }}
{{- $workloads := dict "matchLabels" (dict "tunery/installation" .Release.Name) | toJson }}
{{- $ours := dict "app.kubernetes.io/name" "tunery" "app.kubernetes.io/instance" .Release.Name }}
{{- $servers := dict "matchLabels" $ours | toJson }}
{{- $runners := dict "matchLabels" (dict "tunery/installation" .Release.Name "tunery/kind" "train") | toJson }}
{{- /* A leader is a replica's only pod, which has no index, or the first of its 32 at most. */}}
{{- $isFirst := dict "key" "batch.kubernetes.io/job-completion-index" "operator" "NotIn" "values" (untilStep 1 32 1 | toStrings) }}
{{- $leaders := dict "matchLabels" (dict "tunery/installation" .Release.Name "tunery/kind" "learner") "matchExpressions" (list $isFirst) | toJson }}
# Nothing reaches a workload, unless another policy allows it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tunery.name" . }}-workloads
spec:
  podSelector: {{ $workloads }}
  policyTypes: [Ingress, Egress]
  egress:
    - to: [{podSelector: {{ $servers }}}]
      ports: [{port: 8000}]
    {{- if not .Values.api.clusterIP }}
    - to: {{ toJson .Values.networkPolicies.dnsTo }}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- end }}
---
# vLLM's key guards only some of its routes, so only the servers may call. They never call a training pool.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tunery.name" . }}-called-workloads
spec:
  podSelector:
    matchLabels: {tunery/installation: {{ .Release.Name | quote }}}
    matchExpressions: [{key: tunery/kind, operator: NotIn, values: [learner]}]
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {{ $servers }}}]
---
# A job's runner calls its training pool. Only the leader's own port is opened, since torch and vLLM listen on others.
# For a replica with several pods, the server adds a policy that lets them reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tunery.name" . }}-runners
spec:
  podSelector: {{ $runners }}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {{ $leaders }}}]
      ports: [{port: 8100}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tunery.name" . }}-learners
spec:
  podSelector: {{ $leaders }}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {{ $runners }}}]
      ports: [{port: 8100}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tunery.name" . }}-servers
spec:
  podSelector: {{ $servers }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}]
    - ports: [{port: 8000}]
      from:
        - podSelector: {{ $workloads }}
        {{- range .Values.networkPolicies.privateFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
