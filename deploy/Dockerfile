# One image for routers and workers. From the repository's root:
#   docker build -f deploy/Dockerfile -t pdserve .
# For RDMA add --build-arg EXTRAS=etcd,mooncake or EXTRAS=etcd,nixl.
FROM python:3.12-slim-bookworm

# Triton compiles its launchers with gcc at run time. The libraries are what Mooncake and NIXL load.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      gcc ibverbs-providers libc6-dev libcurl4 libibverbs1 libnuma1 tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --create-home --home-dir /cache pdserve \
 && chmod 1777 /cache

# torch brings the CUDA libraries, and has its own layer as it is most of the image.
ARG TORCH=2.13.0
RUN pip install --no-cache-dir "torch==$TORCH"

ARG EXTRAS=etcd
COPY LICENSE README.md pyproject.toml /src/
COPY pdserve /src/pdserve
RUN pip install --no-cache-dir "/src[$EXTRAS]" && rm -rf /src

# Models and compiled kernels are kept under /cache.
ENV HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
USER 10001
EXPOSE 30000
ENTRYPOINT ["tini", "--", "pdserve"]
CMD ["--help"]
