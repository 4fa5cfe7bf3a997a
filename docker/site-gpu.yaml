# Add to site.yaml, with a second -f, to train on an NVIDIA GPU. Without one, the site stops.
services:
  site:
    image: twopfl:cuda
    build: {target: cuda}
    command: deploy site site --data data --device cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
