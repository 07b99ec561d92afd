# UNTESTED: this image has never been built.
#
#   docker build -t pitcher .
#   docker run --init --stop-timeout 90 -v "$PWD:/etc/pitcher" pitcher serve
#
# The folder holds pitcher.toml. With a SQLite repository in it, user 10001 must be able to write there.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path . --root /out

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates tzdata && rm -rf /var/lib/apt/lists/*
COPY --from=build /out/bin/pitcher /usr/local/bin/
USER 10001
WORKDIR /etc/pitcher
ENTRYPOINT ["pitcher"]
CMD ["serve"]
