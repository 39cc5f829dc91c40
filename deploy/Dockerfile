# An image that can take the place of apache/kafka. docs/containers.md is its manual.
#
#   docker build -f deploy/Dockerfile -t raudal .
#   docker run -p 127.0.0.1:9092:9092 raudal

# Both bases must be the same release of Debian, because the program links the system's libraries.
ARG BUILD_BASE=docker.io/library/rust:1.95-bookworm
ARG RUN_BASE=docker.io/library/debian:bookworm-slim
# The stage or image that has /usr/local/bin/raudal.
ARG BINARY_SOURCE=build

FROM ${BUILD_BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends libssl-dev pkg-config
WORKDIR /source
COPY Cargo.toml Cargo.lock README.md ./
COPY src src
COPY benches benches
RUN cargo install --locked --path . --root /usr/local

FROM ${BINARY_SOURCE} AS binary

FROM ${RUN_BASE}
# The certificates are for an OAuth provider and the client commands. Many compose files check health with nc.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libssl3 netcat-openbsd \
    && rm -rf /var/lib/apt/lists/*
# The user is that of apache/kafka, so that it can read the same mounts. Any user may write to a new volume, since
# `--user` can name any. The node makes its own files private. The link makes the volume the data directory even for a
# properties file that names none, because the program's default is ./raudal-data.
RUN useradd --uid 1000 --user-group appuser \
    && install -d -o appuser -g root -m 0777 /var/lib/kafka/data /var/lib/raudal \
    && ln -s data /var/lib/kafka/raudal-data \
    && mkdir -p /etc/kafka/secrets /mnt/shared/config /opt/kafka/bin \
    && for tool in topics cluster broker-api-versions; do \
        ln -s /etc/kafka/docker/kafka-tool /opt/kafka/bin/kafka-$tool.sh; \
    done
COPY deploy/image /etc/kafka/docker
# A clone that was made under a strict umask has files that only their owner can read.
RUN chmod -R a+rX /etc/kafka/docker
COPY --from=binary /usr/local/bin/raudal /usr/local/bin/
USER 1000
WORKDIR /var/lib/kafka
ENV RAUDAL_KAFKA_ENV=true RAUDAL_SHARDS=1 RAUDAL_SHARD_PORT_STEP=1
# Compose hands an anonymous volume on to a new container only if the new image declares it too.
VOLUME /var/lib/kafka/data /var/lib/raudal
EXPOSE 9092
HEALTHCHECK --interval=5s --timeout=5s --start-period=10m CMD ["/etc/kafka/docker/ready"]
ENTRYPOINT ["/etc/kafka/docker/entrypoint"]
CMD ["serve"]
