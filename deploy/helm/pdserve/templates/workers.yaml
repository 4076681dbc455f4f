{{- range $role := list "prefill" "decode" "colocated" }}
{{- $me := list $ $role }}
{{- $pool := mergeOverwrite (deepCopy $.Values.worker) (index $.Values $role) }}
{{- if or $pool.replicas (ne $role "colocated") }}
{{- $fixed := dict
      "model-path" (required "set model to a hub name or a folder" $.Values.model)
      "disaggregation-mode" (replace "colocated" "null" $role)
      "disaggregation-bootstrap-port" 8998
      "transfer-port" 9100
      "metrics-port" 9400
      "crash-dump-folder" "/cache/crashes" }}
{{- $hosts := int $pool.hosts }}
{{- $_ := set $fixed "nnodes" $hosts }}
{{- /* A worker that cannot use the GPU that it was given must stop, instead of becoming ready on the CPU. */}}
{{- $defaults := dict "weight-version" ($.Values.weightVersion | default (printf "%s@%v" $.Values.model ($.Values.settings.revision | default "") | sha256sum | trunc 8) | toString) }}
{{- if and $pool.gpu.resource $pool.gpu.count }}{{ $_ := set $defaults "device" "cuda" }}{{ end }}
{{- $settings := include "pdserve.settings" (list $ $pool.settings $fixed $defaults) }}
{{- $given := fromYaml $settings }}
{{- $tp := get $given "tp-size" | default 1 | int }}
{{- $ranks := mul $tp (get $given "pp-size" | default 1) | int }}
{{- $sets := get $given "attn-dp-size" | default (get $given "dp-size") | default 1 | int }}
{{- if and (gt $hosts 1) $pool.gpu.count (ne $ranks (mul $hosts $pool.gpu.count | int)) }}
{{- fail (printf "%s has %d hosts with a gpu.count of %v: make its tp-size times its pp-size %d" $role $hosts $pool.gpu.count (mul $hosts $pool.gpu.count)) }}
{{- end }}
{{- if and (eq $hosts 1) $pool.gpu.resource $pool.gpu.count (gt $ranks (int $pool.gpu.count)) (ne (toString (get $given "gpu-id-step")) "0") }}
{{- fail (printf "%s has %d ranks, but a gpu.count of %v: raise it to %d" $role $ranks $pool.gpu.count $ranks) }}
{{- end }}
{{- $each := max 1 (div $tp $sets) | int }}
{{- $pod := include "pdserve.worker" (list $ $role $pool $settings (untilStep $each (min $tp (div $ranks $hosts) | int) $each)) }}
---
{{ include "pdserve.companions" (list $ $role $settings) }}
---
{{- if gt $hosts 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {{- include "pdserve.metadata" $me | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated # the first host is ready only once the others have joined
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $pool.rollingUpdate }}
  leaderWorkerTemplate:
    size: {{ $hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate: {{- $pod | nindent 6 }}
{{- else }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pdserve.metadata" $me | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  minReadySeconds: 5 # routers link to a new worker before the next old one goes
  progressDeadlineSeconds: {{ add $pool.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $pool.rollingUpdate }}
  selector:
    matchLabels: {{- include "pdserve.labels" $me | nindent 6 }}
  template: {{- $pod | nindent 4 }}
{{- end }}
{{- if $pool.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "pdserve.metadata" $me | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: {{ ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" (gt $hosts 1) }}
    kind: {{ ternary "LeaderWorkerSet" "Deployment" (gt $hosts 1) }}
    name: {{ include "pdserve.name" $me }}
  minReplicas: {{ $pool.autoscaling.minReplicas }}
  maxReplicas: {{ $pool.autoscaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: pdserve_workers_needed
          selector:
            matchLabels: { role: {{ $role }}, app_kubernetes_io_instance: {{ $.Release.Name | quote }} }
        target: { type: AverageValue, averageValue: "{{ $sets }}" } # routers count each attention set as a worker
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
    scaleDown:
      stabilizationWindowSeconds: {{ $pool.autoscaling.scaleDownSeconds }}
      policies:
        - { type: Pods, value: 1, periodSeconds: 120 }
{{- end }}
{{- end }}
{{- end }}
