{{- $name := include "raudal.name" . }}
{{- $protocol := include "raudal.protocol" . }}
{{- $isExternal := .Values.external.domain }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "raudal.selector" . | nindent 4 }}
spec:
  serviceName: {{ $name }}-nodes
  replicas: {{ int .Values.replicas }}
  # The first node is not ready until the other voters run.
  podManagementPolicy: Parallel
  minReadySeconds: {{ int .Values.minReadySeconds }}
  selector:
    matchLabels: {{- include "raudal.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "raudal.selector" . | nindent 8 }}
      {{- /* The checksum makes a change of the settings restart the nodes. */}}
      annotations: {{ merge (dict "checksum/settings" (include "raudal.properties" . | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      automountServiceAccountToken: false
      # A service named raudal would add variables such as RAUDAL_PORT, which look like misspelt flags.
      enableServiceLinks: false
      # A node syncs every log when it stops, which can take minutes.
      terminationGracePeriodSeconds: 600
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if .Values.affinity }}
      affinity: {{ toJson .Values.affinity }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "raudal.selector" . | nindent 20 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {{ toJson .Values.seccompProfile }}
      containers:
        - name: raudal
          image: {{ required "set `image` to the image that you built from deploy/Dockerfile" .Values.image | toJson }}
          imagePullPolicy: {{ .Values.imagePullPolicy | quote }}
          command: [raudal, serve]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: RAUDAL_NODE_ID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: RAUDAL_CONFIG, value: /etc/raudal/settings/server.properties}
            - {name: RAUDAL_DATA_DIR, value: /var/lib/kafka/data}
            - {name: RAUDAL_SHARDS, value: "{{ int .Values.shards }}"}
            - {name: RAUDAL_SHARD_PORT_STEP, value: "100"}
            - {name: RAUDAL_HTTP, value: ":8092"}
            - {name: RAUDAL_PEERS, value: {{ include "raudal.peers" . | quote }}}
            - {name: RAUDAL_CLUSTER_LISTEN, value: ":9093"}
            - {name: RAUDAL_CLUSTER_SECRET_FILE, value: /etc/raudal/cluster/secret}
            - name: RAUDAL_LISTENER
              value: "INTERNAL:{{ $protocol }}://:9092{{ if $isExternal }},EXTERNAL:{{ $protocol }}://:9094{{ end }}"
            - name: RAUDAL_ADVERTISE
              value: "INTERNAL://$(POD_NAME).{{ include "raudal.podDomain" . }}{{ if $isExternal }},EXTERNAL://{{ include "raudal.externalAddress" . }}{{ end }}"
            {{- if .Values.tls.secretName }}
            - {name: RAUDAL_TLS_CERT, value: /etc/raudal/tls/tls.crt}
            - {name: RAUDAL_TLS_KEY, value: /etc/raudal/tls/tls.key}
            {{- end }}
            {{- if .Values.logins.secretName }}
            - {name: RAUDAL_ACLS, value: "true"}
            {{- /* Kubernetes would read $(NAME) as a variable, and reads $$ as $. */}}
            - {name: RAUDAL_SUPERUSER, value: {{ .Values.logins.superuser | replace "$" "$$" | toJson }}}
            - {name: RAUDAL_SUPERUSER_PASSWORD_FILE, value: /etc/raudal/logins/password}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: kafka, containerPort: 9092}
            - {name: cluster, containerPort: 9093}
            - {name: http, containerPort: 8092}
          # /health answers during recovery too, and while the node is cut off from the others.
          livenessProbe:
            httpGet: {path: /health, port: 8092}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: 8092}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /var/lib/kafka/data}
            - {name: settings, mountPath: /etc/raudal/settings, readOnly: true}
            - {name: cluster, mountPath: /etc/raudal/cluster, readOnly: true}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/raudal/tls, readOnly: true}
            {{- end }}
            {{- if .Values.logins.secretName }}
            - {name: logins, mountPath: /etc/raudal/logins, readOnly: true}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: {{ $name }}}
        {{- $cluster := .Values.clusterSecret.secretName | default (printf "%s-cluster" $name) }}
        {{- range $volume, $secret := dict "cluster" $cluster "tls" .Values.tls.secretName "logins" .Values.logins.secretName }}
        {{- if $secret }}
        - name: {{ $volume }}
          secret: {secretName: {{ toJson $secret }}, defaultMode: 0440}
        {{- end }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ toJson . }}
        {{- end }}
        resources:
          requests:
            storage: {{ toJson .Values.storage.size }}
