{{/*
The node's directories that the pod mounts, as a YAML list of volume mounts, each with its `hostPath` and `type`.
Always directories, never sockets: the kubelet makes its sockets anew at each start.
*/}}
{{- define "kubeplug.hostMounts" -}}
{{- $needs := include "kubeplug.needs" . | fromJson -}}
{{- $root := clean .Values.kubeletRoot -}}
- name: pod-resources
  hostPath: {{ print $root "/pod-resources" | quote }}
  readOnly: true
{{- /* Under either API: the node's account of who holds what is here, beside the kubelet's checkpoint. */}}
- name: device-plugins
  hostPath: {{ clean .Values.pluginDirectory | quote }}
{{- if $needs.draDrivers }}
- name: plugins-registry
  hostPath: {{ print $root "/plugins_registry" | quote }}
- name: cdi
  hostPath: {{ clean .Values.cdiDirectory | quote }}
  type: DirectoryOrCreate
{{- if has "*" $needs.draDrivers }}
{{- /* CSI drivers mount volumes under here, and our copies must not outlive theirs. */}}
- name: plugins
  hostPath: {{ print $root "/plugins" | quote }}
  mountPropagation: HostToContainer
{{- else }}
{{- range $index, $driver := $needs.draDrivers }}
- name: claims-{{ $index }}
  hostPath: {{ print $root "/plugins/" $driver | quote }}
  type: DirectoryOrCreate
{{- end }}
{{- end }}
{{- end }}
{{- if $needs.nvidia }}
{{- /* NVML and nvidia-ctk are the node's own, and may be installed after the pod starts. */}}
- {name: host, hostPath: /, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
- {name: dev, hostPath: /dev}
- {name: nvidia-state, hostPath: /run/kubeplug, mountPath: /host/run/kubeplug, type: DirectoryOrCreate}
- name: nvidia-cdi
  hostPath: {{ clean .Values.cdiDirectory | quote }}
  mountPath: /host/run/cdi
  type: DirectoryOrCreate
{{- else if or $needs.host $needs.custom }}
{{- range $index, $path := concat (list "/dev" "/sys") (.Values.hostPaths | default list) | uniq }}
- name: host-{{ $index }}
  hostPath: {{ clean $path | quote }}
  mountPath: {{ print "/host" $path | clean | quote }}
  readOnly: true
  {{- if semverCompare ">=1.31.0-0" $.Capabilities.KubeVersion.Version }}
  recursiveReadOnly: IfPossible
  {{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Root, because the kubelet's directories are root's. Unless it is privileged, it can open no device. */}}
{{- define "kubeplug.securityContext" -}}
{{- $needs := include "kubeplug.needs" . | fromJson -}}
{{- $own := dict "runAsUser" 0 "readOnlyRootFilesystem" true "privileged" true -}}
{{- if not (kindIs "bool" .Values.privileged | ternary .Values.privileged (or $needs.nvidia (.Values.securityContext).privileged)) -}}
  {{- $_ := set $own "privileged" false -}}
  {{- $_ := set $own "allowPrivilegeEscalation" false -}}
  {{- $_ := set $own "capabilities" (dict "drop" (list "ALL")) -}}
  {{- $_ := set $own "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{- end -}}
{{- toYaml (mergeOverwrite $own (.Values.securityContext | default dict)) -}}
{{- end -}}
