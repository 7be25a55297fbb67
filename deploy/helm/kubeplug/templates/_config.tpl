{{/* Writes the config file. Text is passed on as it is. Keys get the default devices if they ask for nothing. */}}
{{- define "kubeplug.configText" -}}
{{- if kindIs "string" .Values.config -}}
  {{- .Values.config -}}
{{- else if include "kubeplug.hasNamedConfigs" . -}}
  {{- include "kubeplug.namedTexts" . -}}
{{- else -}}
  {{- $config := deepCopy (.Values.config | default dict) -}}
  {{- include "kubeplug.requireQuotedIds" (list .ConfigKey "" $config) -}}
  {{- if not (include "kubeplug.saysWhatToServe" $config) -}}
    {{- $config = merge $config (.Files.Get "files/default-devices.yaml" | fromYaml) -}}
  {{- end -}}
  {{- if kindIs "slice" $config.drivers -}}
    {{- $drivers := list -}}
    {{- range $config.drivers -}}
      {{- $entry := kindIs "string" . | ternary (dict "use" .) . -}}
      {{- if and (kindIs "map" $entry) (eq (toString $entry.use) "simulated") -}}
        {{- $_ := set $entry "options" (merge ($entry.options | default dict) (dict "overrides" "/etc/podinfo/annotations")) -}}
      {{- end -}}
      {{- $drivers = append $drivers $entry -}}
    {{- end -}}
    {{- $_ := set $config "drivers" $drivers -}}
  {{- end -}}
  {{- toYaml $config }}{{ "\n" -}}
{{- end -}}
{{- end -}}

{{/* Takes a config's keys. Gives text if they list devices or drivers, or are in another tool's format. */}}
{{- define "kubeplug.saysWhatToServe" -}}
{{- $read := include "kubeplug.mappings" (list .) | fromJsonArray | first -}}
{{- if or (pick $read "device" "devices" "drivers" "map" "name") (include "kubeplug.driverOfFormat" $read) }}true{{ end -}}
{{- end -}}

{{- define "kubeplug.configData" -}}
{{- $configs := dict "config.yaml" (include "kubeplug.configText" .) -}}
{{- if .Needs.namedConfigs }}{{ $configs = include "kubeplug.namedTexts" . | fromJson }}{{ end -}}
{{- dict "data" (merge $configs (.Values.files | default dict)) | toYaml -}}
{{- end -}}

{{/* Takes a path, a key and a value. By now Helm has turned 0403 into 259, and what was typed is lost. */}}
{{- define "kubeplug.requireQuotedIds" -}}
{{- $path := index . 0 }}{{ $key := index . 1 }}{{ $value := index . 2 -}}
{{- if kindIs "map" $value -}}
  {{- range $inner, $item := $value -}}
    {{- include "kubeplug.requireQuotedIds" (list (print $path "." $inner) (lower $inner) $item) -}}
  {{- end -}}
{{- else if kindIs "slice" $value -}}
  {{- range $index, $item := $value -}}
    {{- include "kubeplug.requireQuotedIds" (list (printf "%s[%d]" $path $index) $key $item) -}}
  {{- end -}}
{{- else if not (or (kindIs "string" $value) (kindIs "invalid" $value)) -}}
  {{- $ids := list "vendor" "product" "device" "class" "serial" "mode" "name" "domain" "vendors" "deviceids" "allowids" "denyids" "extraids" "pkeys" -}}
  {{- /* Among a GPU's `devices`, a small number is an index or a count. */ -}}
  {{- $isId := and (has $key (list "devices" "exclude")) (or (gt (float64 $value) 255.0) (contains ".selectors" (lower $path))) -}}
  {{- if or $isId (has (regexReplaceAll "[-_]" $key "") $ids) -}}
    {{- fail (printf "%s: Helm has read this as %s, which may not be what you typed; put it in quotes, or use --set-string, or pass the whole file with --set-file config=FILE" $path (toJson $value)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
