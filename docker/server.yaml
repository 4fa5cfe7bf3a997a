# The coordinator. TWOPFL_HOST is this machine's name, as sites reach it. See docs/deployment.md.
name: twopfl-server
services:
  init:
    extends: {file: common.yaml, service: builder}
    command: deploy init federation --address ${TWOPFL_HOST:?}:${TWOPFL_PORT:-8443}
    volumes: ["federation:/home/twopfl/federation"]

  server:
    extends: {file: common.yaml, service: server}
    depends_on:
      init: {condition: service_completed_successfully}
    # This is nginx. The SuperLink listens on the container's loopback only.
    ports: ["${TWOPFL_PORT:-8443}:${TWOPFL_PORT:-8443}"]
    volumes: ["federation:/home/twopfl/federation", "runs:/home/twopfl/runs"]

volumes:
  federation:
  runs:
