{{- /* The same as `kubeplug classes` prints. `helm template` sees no cluster, and gets the newest version. */ -}}
{{- $needs := include "kubeplug.sharedNeeds" . | fromJson -}}
{{- $version := "v1" -}}
{{- range list "v1beta1" "v1beta2" "v1" -}}
  {{- if $.Capabilities.APIVersions.Has (print "resource.k8s.io/" . "/DeviceClass") }}{{ $version = . }}{{ end -}}
{{- end -}}
{{- /* The aliases of one parent chart share .Release and nothing else. */ -}}
{{- if not (hasKey .Release "kubeplugClasses") }}{{ $_ := set .Release "kubeplugClasses" dict }}{{ end -}}
{{- if .Values.dra.deviceClasses -}}
{{- range $resource, $drivers := $needs.classes }}
{{- $value := le (len $resource) 64 | ternary $resource (include "kubeplug.dnsLabel" $resource) }}
{{- $terms := list }}
{{- range $drivers }}
  {{- $terms = append $terms (printf "device.driver == %q && device.attributes[%q].resource == %q" . . $value) }}
{{- end }}
{{- $name := include "kubeplug.className" $resource }}
{{- $other := get $.Release.kubeplugClasses $name }}
{{- with lookup (print "resource.k8s.io/" $version) "DeviceClass" "" $name }}
  {{- $release := dig "metadata" "annotations" "meta.helm.sh/release-name" $.Release.Name . }}
  {{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" $.Release.Namespace . }}
  {{- if or (ne $release $.Release.Name) (ne $namespace $.Release.Namespace) }}
    {{- $other = dict "owner" (printf "the release %s in %s" $release $namespace) "selects" (toString .spec.selectors) }}
  {{- end }}
{{- end }}
{{- if $other }}
  {{- /* An object has one owner, so this release uses the other's class. */}}
  {{- range $drivers }}
    {{- if not (contains (quote .) $other.selects) }}
      {{- fail (printf "the DeviceClass %s belongs to %s, and leaves out the driver %s; add {driver: %s, resource: %s} to dra.extraResources there, or set dra.deviceClasses=false here" $name $other.owner . . $resource) }}
    {{- end }}
  {{- end }}
{{- else }}
{{- $_ := set $.Release.kubeplugClasses $name (dict "owner" (print "the alias " $.Chart.Name) "selects" (join " " $terms)) }}
---
apiVersion: resource.k8s.io/{{ $version }}
kind: DeviceClass
metadata:
  name: {{ quote $name }}
  labels: {{- include "kubeplug.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: {{ join " || " $terms | quote }}
  {{- if and $.Values.dra.extendedResources (semverCompare ">=1.34.0-0" $.Capabilities.KubeVersion.Version) }}
  extendedResourceName: {{ quote $resource }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
