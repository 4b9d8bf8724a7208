{{- $name := include "tunery.name" . }}
{{- $settings := dict
  "HOME" "/tmp"
  "HF_HOME" "/models/huggingface"
  "AWS_DEFAULT_REGION" .Values.blobs.region
  "TUNERY_DATA_DIR" "/tmp/tunery"
  "TUNERY_MODELS_DIR" "/models/copies"
  "TUNERY_BLOB_URL" .Values.blobs.url
  "TUNERY_ENGINE" .Values.engine
  "TUNERY_CPU_ENGINE" (.Values.cpuEngine | default "embedded")
  "TUNERY_COMPUTE" "kubernetes"
  "TUNERY_KUBERNETES" (include "tunery.cluster" .)
  "TUNERY_INTERNAL_URL" (printf "http://%s:8000" (.Values.api.clusterIP | default (printf "%s-api.%s.svc" $name .Release.Namespace)))
  "TUNERY_PUBLIC_PORT" "8080"
  "TUNERY_DRAIN_SECONDS" .Values.drainSeconds
  "TUNERY_LOG_FORMAT" "json" }}
{{- with .Values.blobs.endpoint }}{{ $_ := set $settings "AWS_ENDPOINT_URL_S3" . }}{{ end }}
{{- $settings = mergeOverwrite $settings .Values.settings }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "tunery.labels" (list $ "settings") | nindent 4 }}
data:
  {{- range $variable, $value := $settings }}
  {{ $variable }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}

{{- range $component := list "api" "gateway" }}
{{- $values := get $.Values $component }}
{{- $isApi := eq $component "api" }}
{{- $labels := include "tunery.labels" (list $ $component) }}
{{- if $values.replicas }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/settings: {{ toJson $settings | sha256sum }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      {{- include "tunery.podDefaults" $ | nindent 6 }}
      serviceAccountName: {{ $name }}-{{ $isApi | ternary "api" "unprivileged" }}
      automountServiceAccountToken: {{ $isApi }}
      priorityClassName: {{ include "tunery.priorityClass" (list $ "servers") | quote }}
      terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 30 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      containers:
        - name: tunery
          {{- include "tunery.containerDefaults" $ | nindent 10 }}
          args: [serve, --host, 0.0.0.0, --port, "8000"]
          envFrom:
            - configMapRef: {name: {{ $name }}}
            - secretRef: {name: {{ $.Values.existingSecret | quote }}}
          env:
            - {name: TUNERY_RECONCILE, value: {{ $isApi | quote }}}
          ports:
            - {name: private, containerPort: 8000}
            - {name: public, containerPort: 8080}
          # Plain /healthz also fails while charges cannot be written, when a server must still start, list and delete.
          startupProbe: {httpGet: {path: "/healthz?reachable=true", port: private}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150}
          readinessProbe: {httpGet: {path: "/healthz?reachable=true", port: private}, periodSeconds: 3, timeoutSeconds: 5}
          # Not /healthz, which fails with the database down. A restart would not mend that.
          livenessProbe: {httpGet: {path: /console, port: private}, periodSeconds: 30, timeoutSeconds: 20}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # until no proxy sends it anything new
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: models, mountPath: /models}
            {{- range $.Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: models, persistentVolumeClaim: {claimName: {{ include "tunery.claim" $ | quote }}}}
        {{- range $.Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- with $values.clusterIP }}
  clusterIP: {{ . | quote }}
  {{- end }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: private, port: 8000}
    - {name: public, port: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
{{- end }}
