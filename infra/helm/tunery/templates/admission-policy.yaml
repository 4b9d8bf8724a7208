{{- if and .Values.networkPolicies.enabled .Values.networkPolicies.admissionPolicy (include "tunery.hasGroups" .) }}
{{- $name := printf "%s-%s-network-policies" .Release.Namespace (include "tunery.name" .) }}
# RBAC cannot limit what a NetworkPolicy says, so the right to create one could open or close any pod in the namespace.
# This lets the API's servers create only the policy that connects the pods of one replica to each other.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [networking.k8s.io], apiVersions: ["*"], operations: [CREATE], resources: [networkpolicies]}
  matchConditions:
    - name: by-the-servers
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "tunery.name" . }}-api"
  variables:
    - name: group
      expression: >-
        {"tunery/installation": "{{ .Release.Name }}", "tunery/kind": "learner", "tunery/workload": string(object.metadata.name)}
  validations:
    - message: Tunery may only connect the pods of one training replica to each other.
      expression: >-
        object.spec.podSelector.matchLabels == variables.group
        && [object.spec.ingress.map(rule, rule.from), object.spec.egress.map(rule, rule.to)].all(rules,
          rules.all(peers, size(peers) > 0 && peers.all(peer,
            !has(peer.namespaceSelector) && !has(peer.ipBlock) && peer.podSelector.matchLabels == variables.group)))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
{{- end }}
