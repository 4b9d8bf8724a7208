# A hook runs before the chart's own objects exist, so it uses none of them.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "tunery.name" . }}-migration
  labels: {{- include "tunery.labels" (list $ "migration") | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "tunery.labels" (list $ "migration") | nindent 8 }}
    spec:
      {{- include "tunery.podDefaults" . | nindent 6 }}
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: migration
          {{- include "tunery.containerDefaults" . | nindent 10 }}
          args: [migrate]
          env:
            - name: TUNERY_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: {{ .Values.existingSecret | quote }}, key: TUNERY_DATABASE_URL}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
