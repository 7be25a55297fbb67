{{- include "kubeplug.eachProfile" (list . "kubeplug.configMap") -}}

{{- define "kubeplug.configMap" }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "kubeplug.metadata" . | nindent 2 }}
{{ include "kubeplug.configData" . }}
{{ end -}}
