{{/*
Each kubeplug.offer template takes a built-in driver's options, with ConfigKey. It gives the driver's name, its resources,
and the classes that it declares besides theirs. The chart's tests compare these with `kubeplug classes`.
*/}}
{{- define "kubeplug.offer.host" -}}
{{- $resources := list -}}
{{- range include "kubeplug.mappings" (list .devices) | fromJsonArray -}}
  {{- if not (kindIs "string" .name) -}}
    {{- fail (printf "%s: a device's name is %s; give each device a name, and put it in quotes" $.ConfigKey (toJson .name)) -}}
  {{- end -}}
  {{- $resources = append $resources (print $.domain "/" .name) -}}
{{- end -}}
{{- toJson (dict "driver" (print "host." (regexReplaceAll "^[-.]+" (trunc -58 .domain) "")) "resources" $resources) -}}
{{- end -}}

{{- define "kubeplug.offer.simulated" -}}
{{- toJson (dict "driver" "gpu.example.com" "resources" (list (.resource | default "example.com/gpu"))) -}}
{{- end -}}

{{- define "kubeplug.offer.nvidia" -}}
{{- $resources := include "kubeplug.withRenamed" (list . "nvidia.com" "gpu") | fromJsonArray -}}
{{- $classes := dict "mig.nvidia.com" (include "kubeplug.classSpec" (list "gpu.nvidia.com" "type" "mig" "") | fromJson) -}}
{{- toJson (dict "driver" "gpu.nvidia.com" "resources" $resources "classes" $classes) -}}
{{- end -}}

{{- define "kubeplug.offer.intel" -}}
{{- $resources := include "kubeplug.withRenamed" (list . "gpu.intel.com" "i915" "xe") | fromJsonArray -}}
{{- $classes := dict "gpu.intel.com" (include "kubeplug.classSpec" (list "gpu.intel.com" "vfio" false "intel.com/gpu") | fromJson) -}}
{{- $_ := set $classes "gpu-vfio.intel.com" (include "kubeplug.classSpec" (list "gpu.intel.com" "vfio" true "") | fromJson) -}}
{{- toJson (dict "driver" "gpu.intel.com" "resources" $resources "classes" $classes) -}}
{{- end -}}

{{- define "kubeplug.offer.intel-npu" -}}
{{- $resources := include "kubeplug.withRenamed" (list . "npu.intel.com" "accel") | fromJsonArray -}}
{{- $classes := dict "npu.intel.com" (include "kubeplug.classSpec" (list "npu.intel.com" "" "" "") | fromJson) -}}
{{- toJson (dict "driver" "npu.intel.com" "resources" $resources "classes" $classes) -}}
{{- end -}}

{{- define "kubeplug.offer.amd" -}}
{{- $resources := include "kubeplug.withRenamed" (list . "amd.com" "gpu") | fromJsonArray }}{{ $classes := dict -}}
{{- if eq (toString .resourcenamingstrategy | lower) "mixed" -}}
  {{- $resources = without $resources "amd.com/gpu" -}}
  {{- $_ := set $classes "gpu.amd.com" (include "kubeplug.classSpec" (list "gpu.amd.com" "" "" "amd.com/gpu") | fromJson) -}}
{{- end -}}
{{- toJson (dict "driver" "gpu.amd.com" "resources" $resources "classes" $classes) -}}
{{- end -}}

{{- define "kubeplug.offer.sriov" -}}
{{- $resources := include "kubeplug.listedResources" (list .resourcelist (.resourceprefix | default "intel.com")) | fromJsonArray -}}
{{- toJson (dict "driver" "sriov.devic.es" "resources" $resources) -}}
{{- end -}}

{{- define "kubeplug.offer.rdma" -}}
{{- $resources := include "kubeplug.listedResources" (list .configlist "rdma") | fromJsonArray -}}
{{- toJson (dict "driver" "rdma.devic.es" "resources" ($resources | default (list "rdma/hca"))) -}}
{{- end -}}

{{/* Takes a list of a GPU driver's options, its domain and its usual names. Gives those and what sharing makes of them. */}}
{{- define "kubeplug.withRenamed" -}}
{{- $domain := index . 1 }}{{ $names := slice . 2 }}{{ $resources := list -}}
{{- range include "kubeplug.mappings" (list (first .).sharing) | fromJsonArray -}}
  {{- range $slicing := include "kubeplug.mappings" (list (.mps | default .timeslicing)) | fromJsonArray -}}
    {{- range include "kubeplug.mappings" (list $slicing.resources) | fromJsonArray -}}
      {{- $renamed := and (include "kubeplug.isOn" $slicing.renamebydefault) (gt (int .replicas) 1) -}}
      {{- $names = append $names (.rename | default (print .name (empty $renamed | ternary "" ".shared")) | toString) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $names }}{{ $resources = append $resources (contains "/" . | ternary . (print $domain "/" .)) }}{{ end -}}
{{- toJson $resources -}}
{{- end -}}

{{/* Takes a list of entries that have resourceName and resourcePrefix, and the default prefix. */}}
{{- define "kubeplug.listedResources" -}}
{{- $prefix := last . }}{{ $resources := list -}}
{{- range include "kubeplug.mappings" (list (first .)) | fromJsonArray -}}
  {{- $resources = append $resources (print (.resourceprefix | default $prefix) "/" .resourcename) -}}
{{- end -}}
{{- toJson $resources -}}
{{- end -}}

{{/* Takes a list of a driver, an attribute and its value, and an extended resource. "" leaves either out. */}}
{{- define "kubeplug.classSpec" -}}
{{- $driver := first . }}{{ $value := index . 2 }}{{ $terms := list (printf "device.driver == %q" $driver) -}}
{{- with index . 1 -}}
  {{- $terms = append $terms (printf "%q in device.attributes[%q] && device.attributes[%q][%q] == %s" . $driver $driver . (toJson $value)) -}}
{{- end -}}
{{- $spec := dict "selectors" (list (dict "cel" (dict "expression" (join " && " $terms)))) -}}
{{- with last . }}{{ $_ := set $spec "extendedResourceName" . }}{{ end -}}
{{- toJson $spec -}}
{{- end -}}
