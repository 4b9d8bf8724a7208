{{- if .Values.networkPolicies.enabled }}
{{- $workloads := dict "matchLabels" (dict "tunery/installation" .Release.Name) | toJson }}
{{- $ours := dict "app.kubernetes.io/name" "tunery" "app.kubernetes.io/instance" .Release.Name }}
{{- $servers := dict "matchLabels" $ours | toJson }}
# vLLM's key guards only some of its routes, so this is all that keeps other pods from the rest.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tunery.name" . }}-workloads
spec:
  podSelector: {{ $workloads }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {{ $servers }}}]
  egress:
    - to: [{podSelector: {{ $servers }}}]
      ports: [{port: 8000}]
    {{- if not .Values.api.clusterIP }}
    - to: {{ toJson .Values.networkPolicies.dnsTo }}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- end }}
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
