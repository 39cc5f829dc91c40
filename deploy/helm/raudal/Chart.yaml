apiVersion: v2
name: raudal
description: A cluster of Raudal, a Kafka-compatible log broker
version: 0.1.0
# A node's id comes from the label apps.kubernetes.io/pod-index, which older releases do not set.
kubeVersion: ">=1.28.0-0"
