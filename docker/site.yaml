# A site. TWOPFL_SITE is its invitation folder and TWOPFL_DATA its images, as absolute paths.
# TWOPFL_USER is the owner of both, as UID:GID. See docs/deployment.md.
name: twopfl-site
services:
  site:
    extends: {file: common.yaml, service: site}
    image: twopfl:cpu
    pull_policy: build
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: deploy site site --data data
    user: ${TWOPFL_USER:-1000:1000}
    working_dir: /srv
    environment: {HOME: /srv/site/state, USER: twopfl}
    volumes:
      - ${TWOPFL_SITE:?}:/srv/site
      - ${TWOPFL_DATA:?}:/srv/data:ro
