{{/*
Takes the root context and a template's name, and includes that template for each profile, or once if there are none.
Its context is like the root's, with the profile's values laid over .Values, and these besides:
  Profile     the profile's name, or ""
  ConfigKey   where the config is among the values, for messages
  DaemonSets  the names of all the release's DaemonSets
  Needs       what kubeplug.needs gives
*/}}
{{- define "kubeplug.eachProfile" -}}
{{- $root := first . }}{{ $template := last . }}{{ $profiles := dict }}{{ $daemonSets := list -}}
{{- range $name, $values := $root.Values.profiles -}}
  {{- if not (regexMatch "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$" $name) -}}
    {{- fail (printf "profiles: %q cannot name a DaemonSet; use at most 63 lower-case letters, digits and '-', with no '-' at either end, as in gpu-nodes" $name) -}}
  {{- end -}}
  {{- if kindIs "map" $values }}{{ $_ := set $profiles $name $values }}{{ end -}}
{{- end -}}
{{- $profiles = $profiles | default (dict "" dict) -}}
{{- $shared := dict "Release" $root.Release "Chart" $root.Chart "Capabilities" $root.Capabilities "Files" $root.Files -}}
{{- range keys $profiles -}}
  {{- $daemonSets = append $daemonSets (include "kubeplug.profileName" (dict "Profile" . "Values" $root.Values "Release" $root.Release "Chart" $root.Chart)) -}}
{{- end -}}
{{- range $name, $own := $profiles -}}
  {{- if and (kindIs "string" $root.Values.config) (kindIs "map" $own.config) -}}
    {{- if not (include "kubeplug.saysWhatToServe" $own.config) -}}
      {{- fail (printf "profiles.%s.config: these keys cannot be merged into the top-level config, which is text; give that as keys, or list the profile's own devices or drivers" $name) -}}
    {{- end -}}
  {{- end -}}
  {{- $values := deepCopy (omit $root.Values "profiles") -}}
  {{- include "kubeplug.layOver" (list $values (deepCopy $own)) -}}
  {{- $key := hasKey $own "config" | ternary (print "profiles." $name ".config") "config" -}}
  {{- $context := dict "Values" $values "Profile" $name "ConfigKey" $key "DaemonSets" $daemonSets -}}
  {{- range $field, $value := $shared }}{{ $_ := set $context $field $value }}{{ end -}}
  {{- $_ := set $context "Needs" (include "kubeplug.needs" $context | fromJson) -}}
  {{- include $template $context -}}
{{- end -}}
{{- end -}}

{{/* Takes two mappings, and changes the first as a further values file would: mappings merge, and null removes a key. */}}
{{- define "kubeplug.layOver" -}}
{{- $base := first . -}}
{{- range $key, $value := last . -}}
  {{- if kindIs "invalid" $value -}}
    {{- $_ := unset $base $key -}}
  {{- else if and (kindIs "map" $value) (kindIs "map" (get $base $key)) -}}
    {{- include "kubeplug.layOver" (list (get $base $key) $value) -}}
  {{- else -}}
    {{- $_ := set $base $key $value -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* What all the profiles need together, as JSON with the keys of kubeplug.needs, for the objects that they share. */}}
{{- define "kubeplug.sharedNeeds" -}}
{{- $all := dict "classes" dict "draDrivers" list "formerDrivers" list "priorityClasses" list -}}
{{- range include "kubeplug.eachProfile" (list . "kubeplug.needsItem") | fromYamlArray -}}
  {{- range $key, $value := omit . "classes" "declaredClasses" -}}
    {{- if kindIs "slice" $value }}{{ $value = concat (get $all $key) $value | uniq | sortAlpha }}{{ end -}}
    {{- if $value }}{{ $_ := set $all $key $value }}{{ end -}}
  {{- end -}}
  {{- $_ := set $all "declaredClasses" (merge ($all.declaredClasses | default dict) .declaredClasses) -}}
  {{- range $resource, $drivers := .dra | default false | ternary .classes dict -}}
    {{- $_ := set $all.classes $resource (concat (get $all.classes $resource | default list) $drivers | uniq | sortAlpha) -}}
  {{- end -}}
{{- end -}}
{{- toJson $all -}}
{{- end -}}

{{- define "kubeplug.needsItem" }}
- {{ toJson .Needs }}
{{- end -}}

{{/* A line for each profile that can serve nowhere, since one that comes before it matches all of its nodes. */}}
{{- define "kubeplug.outrankedProfiles" -}}
{{- $earlier := list -}}
{{- range $profile := include "kubeplug.eachProfile" (list . "kubeplug.placementItem") | fromYamlArray -}}
  {{- range $earlier -}}
    {{- $covers := and (or (not .affinity) (deepEqual .affinity $profile.affinity)) (deepEqual .tolerations $profile.tolerations) -}}
    {{- range $key, $value := .nodeSelector -}}
      {{- $covers = and $covers (eq (dig $key "?" ($profile.nodeSelector | default dict)) $value) -}}
    {{- end -}}
    {{- if $covers }}
WARNING: the profile {{ $profile.name }} will serve nowhere: {{ .name }} matches all of its nodes, and comes first by name.
    {{- end -}}
  {{- end -}}
  {{- $earlier = append $earlier $profile -}}
{{- end -}}
{{- end -}}

{{- define "kubeplug.placementItem" }}
- {{ set (pick .Values "nodeSelector" "affinity" "tolerations") "name" .Profile | toJson }}
{{- end -}}
