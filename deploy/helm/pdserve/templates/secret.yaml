{{- if not .Values.secrets.existingSecret }}
{{- $me := list $ "secrets" }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "pdserve.name" $me) | dig "data" "cluster-secret" "" | b64dec }}
apiVersion: v1
kind: Secret
metadata: {{- include "pdserve.metadata" $me | nindent 2 }}
data:
  cluster-secret: {{ .Values.secrets.clusterSecret | default $kept | default (randAlphaNum 48) | b64enc | quote }}
  {{- range $name, $value := pick .Values.secrets "apiKey" "adminApiKey" "hfToken" "etcdPassword" }}
  {{- if $value }}
  {{ kebabcase $name }}: {{ b64enc $value | quote }}
  {{- end }}
  {{- end }}
{{- end }}
