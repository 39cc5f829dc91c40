{{- if not .Values.clusterSecret.secretName }}
{{- $name := printf "%s-cluster" (include "raudal.name" .) }}
{{- /* An upgrade keeps the secret, because a restarted node could not join the others with a new one. */}}
{{- $existing := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "raudal.selector" . | nindent 4 }}
data:
  secret: {{ dig "data" "secret" (randAlphaNum 64 | b64enc) $existing | quote }}
{{- end }}
