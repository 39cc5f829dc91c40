# An image of the broker. It is untested: the project's checks run without a container engine.
#
#   docker build -f deploy/Dockerfile -t raudal .
#   docker run --security-opt seccomp=unconfined --ulimit memlock=-1 --stop-timeout 600 \
#     -p 127.0.0.1:9092-9093:9092-9093 -v raudal:/var/lib/raudal raudal serve --shards 2 --advertise 127.0.0.1
#
# Docker's default seccomp profile blocks io_uring, and the node then refuses to start. Instead of `unconfined` you can
# pass a copy of that profile which also allows io_uring_setup, io_uring_enter and io_uring_register.
#
# Publish one port for each shard. With only 9092, a client bootstraps and then hangs.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock README.md ./
COPY src src
COPY benches benches
RUN cargo install --locked --path . --root /usr/local

FROM debian:bookworm-slim
RUN useradd --system --uid 9092 --user-group raudal && install -d -o raudal -g raudal -m 0750 /var/lib/raudal
COPY --from=build /usr/local/bin/raudal /usr/local/bin/
USER 9092
ENV RAUDAL_DATA_DIR=/var/lib/raudal RAUDAL_LISTEN=0.0.0.0:9092 RAUDAL_SHARD_PORT_STEP=1
VOLUME /var/lib/raudal
EXPOSE 9092
ENTRYPOINT ["raudal"]
CMD ["serve"]
