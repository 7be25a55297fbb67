{{/*
The DRA drivers that may still have claims on a node, as a JSON list: dra.formerDrivers, or else those that the running
DaemonSets were made for. "*" stands for drivers that are not built in, whose names the chart does not know.
`helm template` sees no cluster, and gets none.
*/}}
{{- define "kubeplug.earlierDrivers" -}}
{{- $names := .Values.dra.formerDrivers -}}
{{- if not (kindIs "slice" $names) -}}
  {{- $names = list -}}
  {{- $own := include "kubeplug.profileName" . }}{{ $selector := .Values.nodeSelector | default dict }}{{ $running := dict -}}
  {{- range (lookup "apps/v1" "DaemonSet" .Release.Namespace "").items -}}
    {{- if or (eq .metadata.name $own) (include "kubeplug.isOurs" (list $ .)) }}{{ $_ := set $running .metadata.name . }}{{ end -}}
  {{- end -}}
  {{- $sameNodes := and (hasKey $running $own) (deepEqual $selector (dig $own "spec" "template" "spec" "nodeSelector" dict $running)) -}}
  {{- range $name, $daemons := $running -}}
    {{- $pod := $daemons.spec.template.spec -}}
    {{- $drivers := dig "metadata" "annotations" "kubeplug/dra-drivers" "" $daemons | splitList "," | compact -}}
    {{- $drivers = $drivers | default (include "kubeplug.driversOfVolumes" $pod.volumes | fromJsonArray) -}}
    {{- /* This profile may take nodes over from one that is removed, or by a new selector. */ -}}
    {{- $mayTakeOver := and $drivers (not (and $sameNodes (has $name $.DaemonSets))) -}}
    {{- if or (eq $name $own) (and $mayTakeOver (include "kubeplug.shareANode" (list $selector $pod.nodeSelector))) -}}
      {{- $names = concat $names $drivers -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson $names -}}
{{- end -}}

{{/* Takes a list of node selectors. Gives text if a node matches them all. */}}
{{- define "kubeplug.shareANode" -}}
{{- range $node := (lookup "v1" "Node" "" "").items -}}
  {{- $labels := $node.metadata.labels | default dict }}{{ $matches := true -}}
  {{- range $ -}}
    {{- range $key, $value := . }}{{ $matches = and $matches (hasKey $labels $key) (eq (get $labels $key) $value) }}{{ end -}}
  {{- end -}}
  {{- if $matches }}true{{ end -}}
{{- end -}}
{{- end -}}

{{/* Takes the volumes of a DaemonSet with no annotation, as 0.1.0 made it. Gives its DRA drivers as a JSON list. */}}
{{- define "kubeplug.driversOfVolumes" -}}
{{- $names := list }}{{ $has := dict -}}
{{- range . -}}
  {{- $_ := set $has .name true -}}
  {{- if and .hostPath (regexMatch "^claims-[0-9]+$" .name) }}{{ $names = append $names (base .hostPath.path) }}{{ end -}}
{{- end -}}
{{- if $has.plugins -}}
  {{- /* That mount hides which of the built-in drivers used DRA. */ -}}
  {{- $names = append $names "*" -}}
  {{- if hasKey $has "nvidia-state" }}{{ $names = append $names "gpu.nvidia.com" }}{{ end -}}
  {{- if $has.podinfo }}{{ $names = append $names "gpu.example.com" }}{{ end -}}
{{- end -}}
{{- hasKey $has "plugins-registry" | ternary $names list | toJson -}}
{{- end -}}

{{/* Takes a DRA driver's name, and gives its kind: the reverse of the kubeplug.offer templates. */}}
{{- define "kubeplug.driverKind" -}}
{{- $builtIn := dict "gpu.nvidia.com" "nvidia" "gpu.intel.com" "intel" "npu.intel.com" "intel-npu" "gpu.amd.com" "amd" "sriov.devic.es" "sriov" "rdma.devic.es" "rdma" "gpu.example.com" "simulated" -}}
{{- get $builtIn . | default (hasPrefix "host." . | ternary "host" "custom") -}}
{{- end -}}
