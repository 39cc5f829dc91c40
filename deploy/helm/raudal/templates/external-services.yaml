{{- $external := .Values.external }}
{{- if $external.domain }}
{{- if not (or $external.allowInsecure (and .Values.tls.secretName .Values.logins.secretName)) }}
{{- fail "access from outside needs tls.secretName and logins.secretName; to go without them, set external.allowInsecure" }}
{{- end }}
{{- $shards := int .Values.shards }}
{{- $sharesPort := not (empty .Values.tls.secretName) }}
{{- range $id := until (int .Values.replicas) }}
{{- $names := list }}
{{- range $shard := until ($sharesPort | ternary $shards 1) }}
{{- $names = append $names (printf "b%d.%s" (add $id (mul 1000 $shard)) $external.domain) }}
{{- end }}
{{- $dns := dict "external-dns.alpha.kubernetes.io/hostname" (join "," $names) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "raudal.name" $ }}-external-{{ $id }}
  labels: {{- include "raudal.selector" $ | nindent 4 }}
  annotations: {{ merge $dns $external.annotations | toJson }}
spec:
  type: {{ $external.serviceType | quote }}
  {{- if eq $external.serviceType "LoadBalancer" }}
  # The node then sees each client's own address, which ACLs and connection limits use.
  externalTrafficPolicy: Local
  loadBalancerSourceRanges: {{ toJson $external.loadBalancerSourceRanges }}
  {{- end }}
  # A node leads partitions before a probe finds it ready, and still answers clients while it stops.
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: {{ include "raudal.name" $ }}-{{ $id }}
  ports:
    {{- range $shard := until ($sharesPort | ternary 1 $shards) }}
    - name: kafka-{{ $shard }}
      port: {{ add $external.port (mul 100 $shard) }}
      targetPort: {{ add 9094 (mul 100 $shard) }}
    {{- end }}
{{- end }}
{{- end }}
