# docs/containers.md explains the chart.

# The image that you built from deploy/Dockerfile and pushed, such as registry.example.com/raudal:0.1.0. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The number of nodes. A node's id is its pod's ordinal.
replicas: 3
# How many of the nodes, counted from the first, are voters.
voters: 3
# The shards of each node. Give each a CPU in `resources`.
shards: 1

resources:
  requests:
    cpu: 1
    memory: 2Gi
  limits:
    cpu: 2

storage:
  size: 20Gi
  # Empty for the default class.
  className: ""

# Broker settings, such as `log.retention.hours: 24`.
settings: {}
# More variables for `raudal serve`, in the form of a container's `env`.
extraEnv: []

tls:
  # A secret with tls.crt and tls.key. It turns on TLS for clients.
  secretName: ""

logins:
  # A secret whose key `password` is the superuser's. It turns on SASL and ACLs.
  secretName: ""
  superuser: admin

clusterSecret:
  # A secret whose key `secret` has at least 32 random characters, by which the nodes authenticate each other. If this
  # is empty, the chart makes one. Name your own if you deploy with `helm template` or Argo CD, which would make a new
  # one each time.
  secretName: ""

# Access from outside Kubernetes. It needs `tls` and `logins`.
external:
  # The DNS domain of the brokers' names. It turns the access on.
  domain: ""
  port: 9094
  # LoadBalancer, or ClusterIP behind a gateway of your own.
  serviceType: LoadBalancer
  annotations: {}
  loadBalancerSourceRanges: []
  # Allow the access without TLS or without logins.
  allowInsecure: false

# A rolling update waits this long after a node is ready, so that its replicas can catch up before the next one stops.
minReadySeconds: 30
# The default profile blocks io_uring. To allow it, use `{type: Localhost, localhostProfile: raudal.json}`.
seccompProfile:
  type: RuntimeDefault
podAnnotations: {}
nodeSelector: {}
tolerations: []
# Empty to prefer a different host for each node.
affinity: {}
