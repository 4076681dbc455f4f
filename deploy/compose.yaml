# A split cluster on one machine with two GPUs, with its monitoring:
#   export PDSERVE_CLUSTER_SECRET=$(openssl rand -hex 32)
#   MODEL=Qwen/Qwen3-8B docker compose -f deploy/compose.yaml up --build
name: pdserve

x-pdserve: &pdserve
  image: pdserve
  pull_policy: never
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  stop_grace_period: 130s # --drain-timeout, and a little more
  depends_on:
    etcd:
      condition: service_healthy

x-environment: &environment
  PDSERVE_CLUSTER_SECRET: ${PDSERVE_CLUSTER_SECRET:?make one with openssl rand -hex 32}
  PDSERVE_HOST: 0.0.0.0
  PDSERVE_REGISTRY: etcd://etcd:2379

x-worker: &worker
  <<: *pdserve
  environment:
    <<: *environment
    HF_TOKEN: ${HF_TOKEN:-}
    PDSERVE_CRASH_DUMP_FOLDER: /cache/crashes
    PDSERVE_DEVICE: cuda # a worker that cannot use its GPU stops, instead of serving on the CPU
    PDSERVE_METRICS_PORT: "9400"
    PDSERVE_MODEL_PATH: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  volumes:
    - cache:/cache
  shm_size: 8g
  ulimits:
    memlock: -1
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9400/health')"]
    interval: 10s
    start_period: 30m

services:
  router:
    <<: *pdserve
    command: [router]
    environment:
      <<: *environment
      PDSERVE_API_KEY: ${PDSERVE_API_KEY:-}
      PDSERVE_SLO_ITL_MS: ${PDSERVE_SLO_ITL_MS:-} # with it, placement is adaptive
      PDSERVE_SLO_TPOT_MS: ${PDSERVE_SLO_TPOT_MS:-50}
      PDSERVE_SLO_TTFT_MS: ${PDSERVE_SLO_TTFT_MS:-1000}
    ports:
      - ${BIND:-127.0.0.1}:30000:30000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:30000/health')"]
      interval: 10s
      start_period: 30m

  prefill:
    <<: *worker
    command: [worker, --disaggregation-mode, prefill]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, capabilities: [gpu], device_ids: ["${PREFILL_GPU:-0}"] }

  decode:
    <<: *worker
    command: [worker, --disaggregation-mode, decode]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, capabilities: [gpu], device_ids: ["${DECODE_GPU:-1}"] }

  # It holds only leases, which workers renew, so it needs no volume.
  etcd:
    image: registry.k8s.io/etcd:3.5.21-0
    restart: unless-stopped
    command:
      - etcd
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1
    tmpfs: [/data]
    healthcheck:
      test: [CMD, etcdctl, endpoint, health]
      interval: 2s
      retries: 15

  prometheus:
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    command: [--config.file=/etc/monitoring/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./monitoring:/etc/monitoring:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana:11.6.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/pdserve.json
    volumes:
      - ./monitoring/grafana-dashboard.json:/etc/dashboards/pdserve.json:ro
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/pdserve.yaml:ro
      - ./monitoring/grafana-provider.yaml:/etc/grafana/provisioning/dashboards/pdserve.yaml:ro
    ports:
      - 127.0.0.1:3000:3000

volumes:
  cache:
  prometheus:
