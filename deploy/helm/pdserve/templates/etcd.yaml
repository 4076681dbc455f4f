{{- if not .Values.etcd.url }}
{{- $me := list $ "etcd" }}
apiVersion: v1
kind: Service
metadata: {{- include "pdserve.metadata" $me | nindent 2 }}
spec:
  selector: {{- include "pdserve.labels" $me | nindent 4 }}
  ports:
    - { name: client, port: 2379, targetPort: client }
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pdserve.metadata" $me | nindent 2 }}
spec:
  replicas: 1
  strategy: { type: Recreate } # two at once would be two registries
  selector:
    matchLabels: {{- include "pdserve.labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pdserve.labels" $me | nindent 8 }}
    spec: {{- include "pdserve.pod" (list $ .Values.router) | nindent 6 }}
      containers:
        - name: etcd
          image: {{ .Values.etcd.image | quote }}
          command: [etcd]
          args:
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://{{ include "pdserve.name" $me }}:2379
            - --auto-compaction-retention=1
          ports:
            - { name: client, containerPort: 2379 }
          livenessProbe: { httpGet: { path: /health, port: client }, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /health, port: client }, periodSeconds: 2, timeoutSeconds: 5 }
          resources: {{ toJson .Values.etcd.resources }}
          securityContext: {{- include "pdserve.security" false | nindent 12 }}
          volumeMounts:
            - { name: data, mountPath: /data }
      volumes:
        - { name: data, emptyDir: {} }
{{- end }}
