apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "raudal.name" . }}
  labels: {{- include "raudal.selector" . | nindent 4 }}
data:
  server.properties: {{ include "raudal.properties" . | toJson }}
