{{- $labels := include "kubeplug.labels" . | fromYaml -}}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "kubeplug.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge dict (.Values.podMonitor.labels | default dict) $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kubeplug.selector" . | nindent 6 }}
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: http
      {{- with .Values.podMonitor.interval }}
      interval: {{ . }}
      {{- end }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: replace, replacement: kubeplug, targetLabel: job} {{- /* The alerts expect it under any alias. */}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kubeplug.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge dict (.Values.prometheusRule.labels | default dict) $labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if (.Values.grafanaDashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kubeplug.name" . }}.dashboard {{- /* No profile's name has a dot. */}}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge dict (.Values.grafanaDashboard.labels | default (dict "grafana_dashboard" "1")) $labels | toYaml | nindent 4 }}
  {{- with .Values.grafanaDashboard.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  kubeplug.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
