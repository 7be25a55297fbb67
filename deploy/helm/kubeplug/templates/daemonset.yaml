{{- include "kubeplug.eachProfile" (list . "kubeplug.daemonSet") -}}

{{- define "kubeplug.daemonSet" -}}
{{- $needs := .Needs -}}
{{- $hostMounts := include "kubeplug.hostMounts" . | fromYamlArray -}}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) -}}
{{- if .Values.files }}{{ $_ := set $annotations "checksum/files" (toJson .Values.files | sha256sum) }}{{ end -}}
{{- if .Values.restartOnConfigChange -}}
  {{- $_ := set $annotations "checksum/config" (include "kubeplug.configText" . | sha256sum) -}}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "kubeplug.metadata" . | nindent 2 }}
  {{- with $needs.draDrivers }}
  annotations: {kubeplug/dra-drivers: {{ join "," . | quote }}} {{- /* The next upgrade reads it. */}}
  {{- end }}
spec:
  selector:
    matchLabels: {{- include "kubeplug.selector" . | nindent 6 }}
  {{- with .Values.updateStrategy }}
  updateStrategy: {{- eq (toString .type) "OnDelete" | ternary (pick . "type") . | toYaml | nindent 4 }}
  {{- end }}
  template:
    metadata:
      labels: {{- merge (include "kubeplug.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "kubeplug.name" . }}
      automountServiceAccountToken: {{ not (empty (or $needs.draDrivers $needs.events $needs.namedConfigs (.Values.nodeLabels).onNode)) }}
      terminationGracePeriodSeconds: 30 {{- /* For calls in flight, running hooks and the drivers' clean-up. */}}
      enableServiceLinks: false {{- /* A Service named kubeplug would add KUBEPLUG_* variables. */}}
      {{- range $key := list "priorityClassName" "runtimeClassName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: kubeplug
          {{- include "kubeplug.image" . | nindent 10 }}
          args: [run]
          env: {{- include "kubeplug.env" . | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ int .Values.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 1
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          {{- with .Values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext: {{- include "kubeplug.securityContext" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- if $needs.nvidia }}
          terminationMessagePath: /termination-log {{- /* The default would land in the node's /dev. */}}
          {{- end }}
          volumeMounts:
            {{- /* No subPath, which would freeze the file. */}}
            - {name: config, mountPath: /etc/kubeplug, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $needs.simulated }}
            - {name: podinfo, mountPath: /etc/podinfo, readOnly: true}
            {{- end }}
            {{- range $hostMounts }}
            - {{ merge (omit . "hostPath" "type") (dict "mountPath" .hostPath) | toYaml | indent 14 | trim }}
            {{- end }}
            {{- if and $needs.seesHost (not $needs.nvidia) }}
            {{- /* Where the runtime cannot make a mount read-only recursively, these would be writable. */}}
            - {name: mask, mountPath: /host/dev/shm, readOnly: true}
            - {name: mask, mountPath: /host/sys/fs, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "kubeplug.ownConfigMap" . | default (include "kubeplug.profileName" .) | quote }}}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- if $needs.simulated }}
        - name: podinfo
          downwardAPI:
            items: [{path: annotations, fieldRef: {fieldPath: metadata.annotations}}]
        {{- end }}
        {{- range $hostMounts }}
        - name: {{ .name }}
          hostPath: {path: {{ quote .hostPath }}, type: {{ .type | default "Directory" }}}
        {{- end }}
        {{- if and $needs.seesHost (not $needs.nvidia) }}
        - name: mask
          emptyDir: {}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end -}}
