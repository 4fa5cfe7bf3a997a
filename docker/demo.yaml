# A server, a site of each type and one job on handwritten digits, all on one host:
#   docker compose -f docker/demo.yaml up --build
name: twopfl-demo
services:
  init:
    extends: {file: common.yaml, service: builder}
    command: >-
      deploy init federation --address ${TWOPFL_HOST:-server}:${TWOPFL_PORT:-8443}
      --sites labelled partly unlabelled
    volumes: ["federation:/home/twopfl/federation"]

  server:
    extends: {file: common.yaml, service: server}
    depends_on:
      init: {condition: service_completed_successfully}
    volumes: ["federation:/home/twopfl/federation", "runs:/home/twopfl/runs"]

  labelled:
    extends: {file: common.yaml, service: site}
    command: deploy site site --data data --partition 0/3 --device cpu --threads 1
    depends_on:
      server: {condition: service_healthy}
    volumes:
      - type: volume
        source: federation
        target: /home/twopfl/site
        volume: {subpath: invitations/labelled}

  partly:
    extends: {file: common.yaml, service: site}
    command: deploy site site --data data --partition 1/3 --device cpu --threads 1
    depends_on:
      server: {condition: service_healthy}
    volumes:
      - type: volume
        source: federation
        target: /home/twopfl/site
        volume: {subpath: invitations/partly}

  unlabelled:
    extends: {file: common.yaml, service: site}
    command: deploy site site --data data --partition 2/3 --device cpu --threads 1
    depends_on:
      server: {condition: service_healthy}
    volumes:
      - type: volume
        source: federation
        target: /home/twopfl/site
        volume: {subpath: invitations/unlabelled}

  job:
    extends: {file: common.yaml, service: command}
    command: run engine=deployment rounds=${TWOPFL_ROUNDS:-[10,7,5]} out=runs/demo resume=true
    depends_on:
      server: {condition: service_healthy}
    # Jobs can be submitted on the server's loopback only.
    network_mode: service:server
    restart: on-failure:3
    volumes: ["federation:/home/twopfl/federation", "runs:/home/twopfl/runs"]

volumes:
  federation:
  runs:
