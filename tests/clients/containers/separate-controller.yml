# A cluster as people write it for apache/kafka, with a controller that is not a broker.
x-shared: &shared
  KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
  KAFKA_CONTROLLER_QUORUM_VOTERS: 1@controller:9093
  KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
x-broker: &broker
  <<: *shared
  KAFKA_PROCESS_ROLES: broker
  KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092
  KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTROLLER:PLAINTEXT,INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT

services:
  controller:
    image: raudal
    environment:
      <<: *shared
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: controller
      KAFKA_LISTENERS: CONTROLLER://:9093
  broker-2:
    image: raudal
    ports: ["9092:9092"]
    environment:
      <<: *broker
      KAFKA_NODE_ID: 2
      KAFKA_ADVERTISED_LISTENERS: INSIDE://broker-2:19092,OUTSIDE://localhost:9092
  broker-3:
    image: raudal
    ports: ["9192:9092"]
    environment:
      <<: *broker
      KAFKA_NODE_ID: 3
      KAFKA_ADVERTISED_LISTENERS: INSIDE://broker-3:19092,OUTSIDE://localhost:9192
