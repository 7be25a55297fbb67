{{/*
The node's directories that the pod mounts, as a YAML list of volume mounts, each with its `hostPath` and `type`.
Always directories, never sockets: the kubelet makes its sockets anew at each start.
*/}}
{{- define "kubeplug.hostMounts" -}}
{{- $needs := .Needs -}}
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
{{- end }}
{{- if or $needs.draDrivers $needs.cdi }}
- name: cdi
  hostPath: {{ clean .Values.cdiDirectory | quote }}
  type: DirectoryOrCreate
{{- end }}
{{- if $needs.draDrivers }}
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
{{- if (.Values.nodeLabels).featureFile }}
- name: features
  hostPath: {{ .Values.nodeLabels.featureDirectory | default "/etc/kubernetes/node-feature-discovery/features.d" | clean | quote }}
  mountPath: /features.d
  type: DirectoryOrCreate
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
{{- if $needs.mps }}
- name: mps
  hostPath: {{ include "kubeplug.mpsRoot" . | quote }}
  mountPath: {{ print "/host" (include "kubeplug.mpsRoot" .) | quote }}
  type: DirectoryOrCreate
{{- end }}
{{- else if $needs.seesHost }}
{{- range $index, $path := concat (list "/dev" "/sys") (.Values.hostPaths | default list) | uniq }}
- name: host-{{ $index }}
  hostPath: {{ clean $path | quote }}
  mountPath: {{ print "/host" $path | clean | quote }}
  readOnly: true
  {{- if semverCompare ">=1.31.0-0" $.Capabilities.KubeVersion.Version }}
  recursiveReadOnly: IfPossible
  {{- end }}
{{- end }}
{{- if $needs.driverCdi }}
- name: driver-cdi
  hostPath: {{ clean .Values.cdiDirectory | quote }}
  mountPath: /host/run/cdi
  type: DirectoryOrCreate
{{- end }}
{{- if $needs.amd }}
- name: amd-exporter
  hostPath: /var/lib/amd-metrics-exporter
  mountPath: /host/var/lib/amd-metrics-exporter
  readOnly: true
  type: DirectoryOrCreate
{{- end }}
{{- if $needs.sriov }}
{{- /* The node's routes, and no more of its /proc. */}}
- {name: routes, hostPath: /proc/1/net, mountPath: /host/proc/1/net, readOnly: true}
{{- end }}
{{- end }}
{{- if $needs.sriov }}
{{- /* In the node's own root, /var/run leads to /run. */}}
- name: device-info
  hostPath: /var/run/k8s.cni.cncf.io/devinfo/dp
  mountPath: /host{{ $needs.nvidia | empty | ternary "/var/run" "/run" }}/k8s.cni.cncf.io/devinfo/dp
  type: DirectoryOrCreate
{{- end }}
{{- end -}}

{{/* Root, because the kubelet's directories are root's. Unless it is privileged, it can open no device. */}}
{{- define "kubeplug.securityContext" -}}
{{- $needs := .Needs -}}
{{- $own := dict "runAsUser" 0 "readOnlyRootFilesystem" true "privileged" true -}}
{{- if not (kindIs "bool" .Values.privileged | ternary .Values.privileged (or $needs.opensDevices (.Values.securityContext).privileged)) -}}
  {{- $_ := set $own "privileged" false -}}
  {{- $_ := set $own "allowPrivilegeEscalation" false -}}
  {{- $_ := set $own "capabilities" (dict "drop" (list "ALL")) -}}
  {{- $_ := set $own "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{- end -}}
{{- toYaml (mergeOverwrite $own (.Values.securityContext | default dict)) -}}
{{- end -}}

{{- define "kubeplug.image" -}}
{{- with .Values.image -}}
image: {{ print .repository (empty .digest | ternary (print ":" (.tag | default $.Chart.AppVersion)) (print "@" .digest)) | quote }}
imagePullPolicy: {{ .pullPolicy | default "IfNotPresent" }}
{{- end -}}
{{- end -}}

{{/* Variables rather than flags, so that `kubectl exec ... kubeplug status` sees the same. */}}
{{- define "kubeplug.env" -}}
{{- $needs := .Needs -}}
{{ include "kubeplug.configEnv" . }}
- {name: KUBEPLUG_KEEP_LAST_GOOD_CONFIG, value: "true"}
- {name: KUBEPLUG_LISTEN, value: ":{{ int .Values.port }}"}
- {name: KUBEPLUG_LOG_FORMAT, value: {{ .Values.logFormat }}}
{{- with .Values.logLevel }}
- {name: KUBEPLUG_LOG_LEVEL, value: {{ . }}}
{{- end }}
{{- if $needs.seesHost }}
- {name: KUBEPLUG_HOST_ROOT, value: /host}
{{- end }}
- {name: KUBEPLUG_KUBELET_ROOT, value: {{ clean .Values.kubeletRoot | quote }}}
- {name: KUBEPLUG_PLUGIN_DIRECTORY, value: {{ clean .Values.pluginDirectory | quote }}}
{{- if or $needs.draDrivers $needs.cdi }}
- {name: KUBEPLUG_CDI_DIR, value: {{ clean .Values.cdiDirectory | quote }}}
{{- end }}
{{- if and $needs.draDrivers .Values.dra.deviceMetadata }}
- {name: KUBEPLUG_DEVICE_METADATA, value: "true"}
{{- end }}
{{- if (.Values.nodeLabels).featureFile }}
- {name: KUBEPLUG_LABEL_FILE, value: "/features.d/{{ include "kubeplug.releaseKey" . }}"}
{{- end }}
{{- if (.Values.nodeLabels).onNode }}
- {name: KUBEPLUG_LABEL_NODE, value: "true"}
{{- end }}
{{- if $needs.mps }}
- {name: MPS_ROOT, value: {{ include "kubeplug.mpsRoot" . | quote }}}
{{- end }}
{{- if or $needs.draDrivers $needs.events $needs.namedConfigs (.Values.nodeLabels).onNode }}
- {name: KUBEPLUG_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
{{- end }}
{{- if $needs.events }}
- {name: KUBEPLUG_EVENTS, value: "true"}
{{- end }}
{{- /* With no profile too: every release's config has the same path, so this names its last good one. */}}
- {name: KUBEPLUG_PROFILE, value: "{{ include "kubeplug.releaseKey" . }}/{{ .Profile }}"}
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end -}}
