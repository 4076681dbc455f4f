apiVersion: v2
name: pdserve
description: Disaggregated prefill/decode serving for large language models
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
