{{- /* Outside kube-system, GKE admits a pod of a system priority class only if a quota covers that class. */ -}}
{{- $classes := (include "kubeplug.sharedNeeds" . | fromJson).priorityClasses -}}
{{- $onGke := and (contains "-gke" (print .Capabilities.KubeVersion.Version .Capabilities.KubeVersion.String)) (ne .Release.Namespace "kube-system") -}}
{{- if and $classes (kindIs "bool" .Values.priorityQuota | ternary .Values.priorityQuota $onGke) -}}
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "kubeplug.metadata" . | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson $classes }}}
{{- end }}
