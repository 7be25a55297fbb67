{{/*
The DRA drivers that may still have claims on a node, as a JSON list: dra.formerDrivers, or else those that the running
DaemonSet was made for. "*" stands for drivers that are not built in, whose names the chart does not know.
`helm template` sees no cluster, and gets none.
*/}}
{{- define "kubeplug.earlierDrivers" -}}
{{- $names := .Values.dra.formerDrivers -}}
{{- if not (kindIs "slice" $names) -}}
  {{- $names = list -}}
  {{- with lookup "apps/v1" "DaemonSet" .Release.Namespace (include "kubeplug.name" .) -}}
    {{- with dig "metadata" "annotations" "kubeplug/dra-drivers" "" . -}}
      {{- $names = splitList "," . -}}
    {{- else -}}
      {{- $names = include "kubeplug.driversOfVolumes" .spec.template.spec.volumes | fromJsonArray -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toJson $names -}}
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
{{- $builtIn := dict "gpu.nvidia.com" "nvidia" "gpu.example.com" "simulated" -}}
{{- get $builtIn . | default (hasPrefix "host." . | ternary "host" "custom") -}}
{{- end -}}
