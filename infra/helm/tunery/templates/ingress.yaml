{{- if .Values.ingress.enabled }}
{{- $name := include "tunery.name" . }}
# Only the public port, on which the server itself refuses internal and admin routes, metrics and the admin key.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels: {{- include "tunery.labels" (list $ "ingress") | nindent 4 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  tls:
    - {hosts: [{{ .Values.ingress.host | quote }}], secretName: {{ .Values.ingress.tlsSecret | quote }}}
  rules:
    - host: {{ .Values.ingress.host | quote }}
      http:
        paths:
          {{- if .Values.gateway.replicas }}
          {{- range list "/v1/chat/completions" "/v1/completions" }}
          - {path: {{ . }}, pathType: Exact, backend: {service: {name: {{ $name }}-gateway, port: {name: public}}}}
          {{- end }}
          {{- end }}
          - {path: /, pathType: Prefix, backend: {service: {name: {{ $name }}-api, port: {name: public}}}}
{{- end }}
