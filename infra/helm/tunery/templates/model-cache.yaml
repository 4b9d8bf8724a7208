{{- if not .Values.modelCache.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "tunery.claim" . }}
  annotations:
    helm.sh/resource-policy: keep # it holds the only copy of models that came from a folder or S3
spec:
  accessModes: [{{ .Values.modelCache.accessMode }}]
  {{- with .Values.modelCache.storageClassName }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.modelCache.size | quote }}}
{{- end }}
