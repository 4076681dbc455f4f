{{- range $role := list "prefill" "decode" "colocated" }}
{{- $me := list $ $role }}
{{- $pool := mergeOverwrite (deepCopy $.Values.worker) (index $.Values $role) }}
{{- if or $pool.replicas (ne $role "colocated") }}
{{- $fixed := dict
      "model-path" (required "set model to a hub name or a folder" $.Values.model)
      "disaggregation-mode" (replace "colocated" "null" $role)
      "disaggregation-bootstrap-port" 8998
      "transfer-port" 8999
      "metrics-port" 9400
      "crash-dump-folder" "/cache/crashes" }}
{{- /* A worker that cannot use the GPU that it was given must stop, instead of becoming ready on the CPU. */}}
{{- $defaults := dict "weight-version" ($.Values.weightVersion | default (printf "%s@%v" $.Values.model ($.Values.settings.revision | default "") | sha256sum | trunc 8) | toString) }}
{{- if and $pool.gpu.resource $pool.gpu.count }}{{ $_ := set $defaults "device" "cuda" }}{{ end }}
{{- $settings := include "pdserve.settings" (list $ $pool.settings $fixed $defaults) }}
{{- $devices := dict }}
{{- range $device := list $pool.gpu $pool.rdma }}
{{- if and $device.resource $device.count }}{{ $_ := set $devices $device.resource $device.count }}{{ end }}
{{- end }}
---
{{ include "pdserve.companions" (list $ $role $settings) }}
---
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
  template:
    metadata:
      labels: {{- include "pdserve.labels" $me | nindent 8 }}
      annotations: {{- include "pdserve.annotations" (list $pool $settings 9400) | nindent 8 }}
    spec: {{- include "pdserve.pod" (list $ $pool) | nindent 6 }}
      {{- include "pdserve.grace" $settings | nindent 6 }}
      containers:
        - name: worker
          {{- include "pdserve.image" $ | nindent 10 }}
          args: [worker, --config, /etc/pdserve/pdserve.yaml]
          env:
            - { name: PDSERVE_HOST, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            {{- include "pdserve.secret" (list $ "PDSERVE_CLUSTER_SECRET" "cluster-secret") | nindent 12 }}
            {{- include "pdserve.secret" (list $ "PDSERVE_ETCD_PASSWORD" "etcd-password") | nindent 12 }}
            {{- include "pdserve.secret" (list $ "HF_TOKEN" "hf-token") | nindent 12 }}
            {{- range $pool.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: control, containerPort: 8998 }
            - { name: transfer, containerPort: 8999 }
            - { name: http, containerPort: 9400 }
          # SIGTERM drains a worker. It is then alive, but not ready.
          startupProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div $pool.startupSeconds 5 }}
          livenessProbe: { httpGet: { path: /live, port: http }, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /health, port: http }, periodSeconds: 5, timeoutSeconds: 5 }
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ mergeOverwrite (dict "limits" $devices) $pool.resources | toJson }}
          securityContext: {{- include "pdserve.security" (not (empty $pool.rdma.resource)) | nindent 12 }}
          volumeMounts:
            - { name: settings, mountPath: /etc/pdserve }
            - { name: cache, mountPath: /cache }
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
            {{- range $pool.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - { name: settings, configMap: { name: {{ include "pdserve.name" $me }} } }
        {{- if $pool.cacheClaim }}
        - { name: cache, persistentVolumeClaim: { claimName: {{ $pool.cacheClaim }} } }
        {{- else }}
        - { name: cache, emptyDir: {} }
        {{- end }}
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: {{ $pool.sharedMemory }} } }
        - { name: tmp, emptyDir: {} }
        {{- range $pool.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- if $pool.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "pdserve.metadata" $me | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "pdserve.name" $me }} }
  minReplicas: {{ $pool.autoscaling.minReplicas }}
  maxReplicas: {{ $pool.autoscaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: pdserve_workers_needed
          selector:
            matchLabels: { role: {{ $role }}, app_kubernetes_io_instance: {{ $.Release.Name | quote }} }
        target: { type: AverageValue, averageValue: "1" }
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
