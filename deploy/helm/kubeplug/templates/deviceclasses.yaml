{{- /* The same as `kubeplug classes` prints. `helm template` sees no cluster, and gets the newest version. */ -}}
{{- $needs := include "kubeplug.sharedNeeds" . | fromJson -}}
{{- $version := "v1" -}}
{{- range list "v1beta1" "v1beta2" "v1" -}}
  {{- if $.Capabilities.APIVersions.Has (print "resource.k8s.io/" . "/DeviceClass") }}{{ $version = . }}{{ end -}}
{{- end -}}
{{- $classes := list -}}
{{- $given := $needs.dra | default false | ternary (include "kubeplug.givenClasses" . | fromJson) dict -}}
{{- range $name, $spec := $given }}{{ $classes = append $classes (dict "name" $name "spec" $spec) }}{{ end -}}
{{- range $resource, $drivers := $needs.classes -}}
  {{- $value := le (len $resource) 64 | ternary $resource (include "kubeplug.dnsLabel" $resource) -}}
  {{- $terms := list -}}
  {{- range $drivers -}}
    {{- $terms = append $terms (printf "device.driver == %q && device.attributes[%q].resource == %q" . . $value) -}}
  {{- end -}}
  {{- $spec := dict "selectors" (list (dict "cel" (dict "expression" (join " || " $terms)))) -}}
  {{- if include "kubeplug.hasExtendedResources" $ }}{{ $_ := set $spec "extendedResourceName" $resource }}{{ end -}}
  {{- range $given -}}
    {{- if eq (toString .extendedResourceName) $resource }}{{ $_ := unset $spec "extendedResourceName" }}{{ end -}}
  {{- end -}}
  {{- $name := include "kubeplug.className" $resource -}}
  {{- if not (hasKey $given $name) -}}
    {{- $classes = append $classes (dict "name" $name "spec" $spec "resource" $resource "drivers" $drivers) -}}
  {{- end -}}
{{- end -}}
{{- $taken := dict }}{{ $extended := list -}}
{{- range $classes }}{{ $_ := set $taken .name true }}{{ $extended = append $extended .spec.extendedResourceName }}{{ end -}}
{{- range $name, $spec := $needs.declaredClasses -}}
  {{- if or (not (include "kubeplug.hasExtendedResources" $)) (has $spec.extendedResourceName $extended) }}{{ $spec = omit $spec "extendedResourceName" }}{{ end -}}
  {{- if not (hasKey $taken $name) }}{{ $classes = append $classes (dict "name" $name "spec" $spec "usesAny" true) }}{{ end -}}
{{- end -}}
{{- /* The aliases of one parent chart share .Release and nothing else. */ -}}
{{- if not (hasKey .Release "kubeplugClasses") }}{{ $_ := set .Release "kubeplugClasses" dict }}{{ end -}}
{{- if .Values.dra.deviceClasses -}}
{{- range $class := $classes }}
{{- $other := get $.Release.kubeplugClasses .name }}
{{- with lookup (print "resource.k8s.io/" $version) "DeviceClass" "" .name }}
  {{- $release := dig "metadata" "annotations" "meta.helm.sh/release-name" $.Release.Name . }}
  {{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" $.Release.Namespace . }}
  {{- if or (ne $release $.Release.Name) (ne $namespace $.Release.Namespace) }}
    {{- $other = dict "owner" (printf "the release %s in %s" $release $namespace) "spec" .spec }}
  {{- end }}
{{- end }}
{{- if $other }}
  {{- /* An object has one owner, so this release uses the other's class. */}}
  {{- range .drivers }}
    {{- if not (contains (quote .) (toString $other.spec.selectors)) }}
      {{- fail (printf "the DeviceClass %s belongs to %s, and leaves out the driver %s; add {driver: %s, resource: %s} to dra.extraResources there, or set dra.deviceClasses=false here" $class.name $other.owner . . $class.resource) }}
    {{- end }}
  {{- else }}
    {{- if and (not $class.usesAny) (ne (pick $class.spec "selectors" "config" | toJson) (pick $other.spec "selectors" "config" | toJson)) }}
      {{- fail (printf "the DeviceClass %s belongs to %s, and differs from the one in dra.classes; upgrade that one first, or set dra.deviceClasses=false here" $class.name $other.owner) }}
    {{- end }}
  {{- end }}
{{- else }}
{{- $_ := set $.Release.kubeplugClasses .name (dict "owner" (print "the alias " $.Chart.Name) "spec" .spec) }}
---
apiVersion: resource.k8s.io/{{ $version }}
kind: DeviceClass
metadata:
  name: {{ quote .name }}
  labels: {{- include "kubeplug.labels" $ | nindent 4 }}
spec: {{- toYaml .spec | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
