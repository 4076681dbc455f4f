host: "::1"
model: models/tiny
page_size: 32
slo-ttft-ms: 900

up:
  prefill: 2
  disable-cuda-graph: true

router:
  port: 30001
  slo-ttft-ms: 1000
  adaptive-without: [short, roles]

worker:
  disaggregation-mode: decode

bench:
  serve:
    input-len: 77
