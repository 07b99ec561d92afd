# UNTESTED: this image has never been built.
#
#   docker build -t pitcher .
#   docker run --init --stop-timeout 90 \
#     -v "$PWD/pitcher.toml:/etc/pitcher/pitcher.toml:ro" -v pitcher-data:/var/lib/pitcher pitcher serve
#
# The default SQLite repository is kept in /var/lib/pitcher. Name that volume, as above: a new container gets
# a new unnamed one, and would send again what the old container had sent but not yet deleted.
# If you mount a whole folder on /etc/pitcher, the repository is in that folder, and user 10001 must be able
# to write there.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path . --root /out

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates tzdata && rm -rf /var/lib/apt/lists/*
COPY --from=build /out/bin/pitcher /usr/local/bin/
# The default repository is beside the config, so a link leads from there to the volume. The config's folder
# stays root's, so that a repository of another name cannot end up inside the container unnoticed.
RUN install -d /etc/pitcher && install -d -o 10001 -m 700 /var/lib/pitcher \
  && ln -s /var/lib/pitcher/pitcher.db /etc/pitcher/pitcher.db
VOLUME /var/lib/pitcher
USER 10001
WORKDIR /etc/pitcher
ENTRYPOINT ["pitcher"]
CMD ["serve"]
