{{- if .Values.priorityClasses }}
{{- range $rank, $value := dict "servers" 3000 "serving" 2000 "training" 0 }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "tunery.priorityClass" (list $ $rank) }}
value: {{ $value }}
{{- end }}
{{- end }}
