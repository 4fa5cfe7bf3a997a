# What the services of the other files extend.
services:
  command:
    image: twopfl:${TWOPFL_TARGET:-cpu}
    pull_policy: never
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  # One service in each file builds the image, which the others share.
  builder:
    extends: command
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: ${TWOPFL_TARGET:-cpu}

  server:
    extends: command
    command: deploy server federation
    restart: unless-stopped
    healthcheck:
      test: [CMD, twopfl, deploy, status, federation]
      interval: 30s
      timeout: 20s
      start_period: 60s

  site:
    extends: command
    restart: unless-stopped
    healthcheck:
      test: [CMD, twopfl, deploy, status, site]
      interval: 30s
      timeout: 20s
      start_period: 60s
