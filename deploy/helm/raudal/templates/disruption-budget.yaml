apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "raudal.name" . }}
  labels: {{- include "raudal.selector" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "raudal.selector" . | nindent 6 }}
