# One image serves as server or site. From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t twopfl:cpu .
#   docker build -f docker/Dockerfile --target cuda -t twopfl:cuda .
FROM python:3.14-slim-bookworm AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 twopfl \
    && install --directory --owner twopfl --group twopfl /home/twopfl/federation /home/twopfl/runs
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
WORKDIR /home/twopfl
ENTRYPOINT ["twopfl"]

# PyPI's PyTorch brings the CUDA libraries; the host needs only NVIDIA's driver and toolkit.
FROM base AS cuda
RUN pip install torch==2.16.0 torchvision==0.29.2
COPY . /opt/twopfl
RUN pip install /opt/twopfl
USER twopfl

FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch==2.16.0 torchvision==0.29.2
COPY . /opt/twopfl
RUN pip install /opt/twopfl
USER twopfl
