# Gives each pod a name in DNS.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "raudal.name" . }}-nodes
  labels: {{- include "raudal.selector" . | nindent 4 }}
spec:
  clusterIP: None
  # No node is ready until the nodes have found each other.
  publishNotReadyAddresses: true
  selector: {{- include "raudal.selector" . | nindent 4 }}
  ports:
    - {name: cluster, port: 9093}
    - {name: http, port: 8092}
---
# The bootstrap address of clients inside Kubernetes.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "raudal.name" . }}
  labels: {{- include "raudal.selector" . | nindent 4 }}
spec:
  selector: {{- include "raudal.selector" . | nindent 4 }}
  ports:
    - {name: kafka, port: 9092}
