# One image for routers and workers. From the repository's root:
#   docker build -f deploy/Dockerfile -t pdserve .
# For RDMA add --build-arg EXTRAS=etcd,mooncake or EXTRAS=etcd,nixl.
FROM python:3.12-slim-bookworm

# Triton compiles its launchers at run time, with gcc and the Python.h that the base image brings.
# The libraries are what Mooncake and NIXL load.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      gcc ibverbs-providers libc6-dev libcurl4 libibverbs1 libnuma1 tini \
 && rm -rf /var/lib/apt/lists/* \
 && echo '#include <Python.h>' | gcc $(python3-config --includes) -fsyntax-only -x c - \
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
# GKE mounts the driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 10001
EXPOSE 30000
ENTRYPOINT ["tini", "--", "pdserve"]
CMD ["--help"]
