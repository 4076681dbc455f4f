# The same file on every machine. Any flag can be a key.
host: 0.0.0.0

router:
  port: 30000
  slo-ttft-ms: 1000
  slo-tpot-ms: 50

worker:
  model-path: Qwen/Qwen3-8B
  registry: http://10.0.0.1:30000
