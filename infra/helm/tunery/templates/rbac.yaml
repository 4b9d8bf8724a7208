{{- $name := include "tunery.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-api
  annotations: {{ toJson .Values.api.serviceAccountAnnotations }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-unprivileged
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-api
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, delete]}
  - {apiGroups: [apps], resources: [deployments], verbs: [create, get, list, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- if include "tunery.hasGroups" . }}
  - {apiGroups: [batch], resources: [jobs], verbs: [patch]} # to suspend and resume a replica with several pods
  {{- if .Values.networkPolicies.enabled }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]} # see admission-policy.yaml
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-api
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-api}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-api, namespace: {{ .Release.Namespace | quote }}}
