# Add to site.yaml, with a second -f, to train on an NVIDIA GPU.
services:
  site:
    image: twopfl:cuda
    build: {target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
