# For deploy/compose.yaml. Elsewhere, list every router; workers are optional.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: pdserve
    static_configs:
      - targets: ["router:30000", "prefill:9400", "decode:9400"]
