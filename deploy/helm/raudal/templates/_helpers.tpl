{{/* The name of the StatefulSet and of the bootstrap service, and the start of every other name. */}}
{{- define "raudal.name" -}}
{{- $name := contains "raudal" .Release.Name | ternary .Release.Name (printf "%s-raudal" .Release.Name) -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,49}$" $name) -}}
{{- fail (printf "the services cannot be named after %q: choose a shorter release name that starts with a letter and has no dot" $name) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "raudal.selector" -}}
app.kubernetes.io/name: raudal
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The domain in which each pod has its name. */}}
{{- define "raudal.podDomain" -}}
{{ include "raudal.name" . }}-nodes.{{ .Release.Namespace }}.svc
{{- end }}

{{/* The value of --peers. */}}
{{- define "raudal.peers" -}}
{{- range $id := until (int (min .Values.replicas .Values.voters)) -}}
{{ if $id }},{{ end }}{{ $id }}@{{ include "raudal.name" $ }}-{{ $id }}.{{ include "raudal.podDomain" $ }}:9093
{{- end -}}
{{- end }}

{{/* The security protocol of the listeners. */}}
{{- define "raudal.protocol" -}}
{{ if .Values.logins.secretName }}SASL_{{ end }}{{ if .Values.tls.secretName }}SSL{{ else }}PLAINTEXT{{ end }}
{{- end }}

{{/* The address of the external listener. With TLS a node's shards share one port, and SNI tells them apart. */}}
{{- define "raudal.externalAddress" -}}
{{ if .Values.tls.secretName }}b{broker}{{ else }}b$(RAUDAL_NODE_ID){{ end }}.{{ .Values.external.domain }}:{{ int .Values.external.port }}
{{- end }}

{{/* The settings as a properties file. The escapes keep each value on its own line. */}}
{{- define "raudal.properties" -}}
{{- range $name, $value := .Values.settings -}}
{{- $text := kindIs "string" $value | ternary $value (toJson $value) -}}
{{ $name }}={{ $text | replace "\\" "\\\\" | replace "\n" "\\n" | replace "\r" "\\r" }}
{{ end -}}
{{- end }}
