# Three nodes, in the variables of apache/kafka. Clients use localhost:9092, 9192 or 9292 on the host, and kafka-1:19092
# and so on in a container.
#
#   docker compose -f deploy/compose/three-nodes.yml up
x-node: &node
  image: raudal
  stop_grace_period: 10m

x-environment: &environment
  CLUSTER_ID: UmF1ZGFsRXhhbXBsZTAwMQ
  KAFKA_PROCESS_ROLES: broker,controller
  KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka-1:9093,2@kafka-2:9093,3@kafka-3:9093
  KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
  KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
  KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://:9093
  KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
  KAFKA_DEFAULT_REPLICATION_FACTOR: 3
  KAFKA_MIN_INSYNC_REPLICAS: 2
  KAFKA_NUM_PARTITIONS: 3
  KAFKA_LOG_DIRS: /var/lib/kafka/data

services:
  kafka-1:
    <<: *node
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["data-1:/var/lib/kafka/data"]
    environment:
      <<: *environment
      KAFKA_NODE_ID: 1
      KAFKA_ADVERTISED_LISTENERS: HOST://localhost:9092,CONTAINERS://kafka-1:19092
  kafka-2:
    <<: *node
    ports: ["127.0.0.1:9192:9092"]
    volumes: ["data-2:/var/lib/kafka/data"]
    environment:
      <<: *environment
      KAFKA_NODE_ID: 2
      KAFKA_ADVERTISED_LISTENERS: HOST://localhost:9192,CONTAINERS://kafka-2:19092
  kafka-3:
    <<: *node
    ports: ["127.0.0.1:9292:9092"]
    volumes: ["data-3:/var/lib/kafka/data"]
    environment:
      <<: *environment
      KAFKA_NODE_ID: 3
      KAFKA_ADVERTISED_LISTENERS: HOST://localhost:9292,CONTAINERS://kafka-3:19092

volumes:
  data-1:
  data-2:
  data-3:
