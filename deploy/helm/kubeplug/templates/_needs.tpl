{{/*
Reads from the config only what decides the release's objects, and gives it as JSON. Helm cannot run kubeplug's loader,
and no other value says these things. The chart's tests compare the two. Every other key is kubeplug's to judge.
  devicePlugin, dra        the APIs that the config uses
  host, nvidia, intel...   the built-in drivers in use, former ones too
  seesHost                 some driver reads the node's /dev and /sys
  opensDevices             a driver needs a privileged pod
  driverCdi                a driver writes CDI specs of its own, under the host root
  custom                   a driver is not built in, so the chart knows neither its name nor its resources
  customWithoutClass       such a driver uses DRA, and no value names its resources or its classes
  formerDrivers            the DRA drivers that the config no longer has, which answer until their last claim ends
  draDrivers               those and the config's, by name, with "*" for any that is not built in
  classes                  the drivers of each resource that is served through DRA
  declaredClasses          the specs of the classes that built-in drivers declare besides, by name
  events                   the pods write Events
  cdi                      the pods write CDI specs, also as device plugins
  namedConfigs             a label of each Node chooses the config
  mps, mpsDaemon           see kubeplug.mpsNeeds
  priorityClasses          those of Kubernetes' own that the pods have
*/}}
{{- define "kubeplug.needs" -}}
{{- $needs := dict "draDrivers" list "classes" dict "declaredClasses" dict "events" (.Values.events).enabled "cdi" .Values.mountCdiDirectory -}}
{{- $_ := set $needs "priorityClasses" (regexFindAll "^system-.*" (.Values.priorityClassName | default "") 1 | default list) -}}
{{- $_ := set $needs "namedConfigs" (include "kubeplug.hasNamedConfigs" . | empty | not) -}}
{{- $needs = merge $needs (include "kubeplug.mpsNeeds" . | fromJson) -}}
{{- $served := .Values.dra.extraResources | default list -}}
{{- range include "kubeplug.drivers" . | fromJsonArray -}}
  {{- $api := toString .api | lower -}}
  {{- if not (has $api (list "device-plugin" "dra")) }}{{ fail (printf "%s: api is %q; use device-plugin or dra" $.ConfigKey $api) }}{{ end -}}
  {{- $builtIn := has .use (list "host" "nvidia" "intel" "intel-npu" "amd" "sriov" "rdma" "simulated") -}}
  {{- $_ := set $needs ($builtIn | ternary .use "custom") true -}}
  {{- $_ := set $needs (eq $api "dra" | ternary "dra" "devicePlugin") true -}}
  {{- if eq .use "host" }}{{ include "kubeplug.requireVisiblePaths" (list .options $.Values.hostPaths $.ConfigKey) }}{{ end -}}
  {{- if and (eq .use "host") (include "kubeplug.setsOwnership" .options) }}{{ $_ := set $needs "cdi" true }}{{ end -}}
  {{- if and $builtIn (include "kubeplug.isOn" .options.nonroot) }}{{ $_ := set $needs "cdi" true }}{{ end -}}
  {{- if and (eq .use "intel") (eq $api "dra") }}{{ $_ := set $needs "opensDevices" true }}{{ end -}}
  {{- $restoresSpecs := and (eq .use "intel") (include "kubeplug.isOn" (dig "restorecdispecs" true .options | toString | replace "<nil>" "true")) -}}
  {{- if or $restoresSpecs (and $builtIn (include "kubeplug.isOn" .options.usecdi)) }}{{ $_ := set $needs "driverCdi" true }}{{ end -}}
  {{- if and (eq $api "dra") $builtIn -}}
    {{- $offer := include (print "kubeplug.offer." .use) (set .options "ConfigKey" $.ConfigKey) | fromJson -}}
    {{- $_ := set $needs "draDrivers" (append $needs.draDrivers $offer.driver | uniq) -}}
    {{- $_ := merge $needs.declaredClasses ($offer.classes | default dict) -}}
    {{- range $offer.resources }}{{ $served = append $served (dict "driver" $offer.driver "resource" .) }}{{ end -}}
  {{- else if eq $api "dra" -}}
    {{- $_ := set $needs "customWithoutClass" (not (or $.Values.dra.extraResources $.Values.dra.classes)) -}}
    {{- $_ := set $needs "draDrivers" (append $needs.draDrivers "*" | uniq) -}}
  {{- end -}}
{{- else -}}
  {{- fail (print .ConfigKey ": nothing to serve; add an entry to `devices` or to `drivers`") -}}
{{- end -}}
{{- $former := list -}}
{{- range include "kubeplug.earlierDrivers" . | fromJsonArray | uniq -}}
  {{- if not (has . $needs.draDrivers) -}}
    {{- $former = append $former . -}}
    {{- $_ := set $needs (include "kubeplug.driverKind" .) true -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $needs "formerDrivers" $former -}}
{{- if or $needs.nvidia $needs.amd }}{{ $_ := set $needs "opensDevices" true }}{{ end -}}
{{- $_ := set $needs "seesHost" (pick $needs "host" "nvidia" "intel" "intel-npu" "amd" "sriov" "rdma" "custom" | empty | not) -}}
{{- /* Sorted, so that a driver which becomes a former one does not change the pod. */ -}}
{{- $_ := set $needs "draDrivers" (concat $needs.draDrivers $former | sortAlpha) -}}
{{- range $served -}}
  {{- if not (has .driver $former) -}}
    {{- $_ := set $needs.classes .resource (append (get $needs.classes .resource | default list) .driver | uniq | sortAlpha) -}}
  {{- end -}}
{{- end -}}
{{- toJson $needs -}}
{{- end -}}

{{/* The config's drivers, as a JSON list of {use, api, options}. */}}
{{- define "kubeplug.drivers" -}}
{{- include (include "kubeplug.hasNamedConfigs" . | empty | ternary "kubeplug.driversOfFile" "kubeplug.namedDrivers") . -}}
{{- end -}}

{{- define "kubeplug.driversOfFile" -}}
{{- $parsed := include "kubeplug.configText" . | fromYaml -}}
{{- if $parsed.Error }}{{ fail (print .ConfigKey ": not a YAML mapping: " $parsed.Error) }}{{ end -}}
{{- $config := include "kubeplug.mappings" (list $parsed) | fromJsonArray | first | default dict -}}
{{- $api := $config.api | default "device-plugin" -}}
{{- $devices := $config.devices | default $config.device -}}
{{- $hostApi := "" }}{{ $drivers := list -}}
{{- with include "kubeplug.driverOfFormat" $config -}}
  {{- if $config.api -}}
    {{- $tool := get (dict "nvidia" "NVIDIA's" "sriov" "the SR-IOV plugin's" "rdma" "the RDMA plugin's") . -}}
    {{- fail (printf "%s: this is %s format, which has no `api`; put its settings under drivers: [{use: %s, options: ...}]" $.ConfigKey $tool .) -}}
  {{- end -}}
  {{- $drivers = list (dict "use" . "api" $api "options" $config) -}}
{{- end -}}
{{- range include "kubeplug.mappings" (list $config.drivers "use") | fromJsonArray -}}
  {{- $options := include "kubeplug.mappings" (list .options) | fromJsonArray | first | default dict -}}
  {{- $use := required (print $.ConfigKey ".drivers: an entry has no `use`; name its driver, as in {use: nvidia}") .use | toString -}}
  {{- if and $devices (eq $use "host") (not $options) -}}
    {{- $hostApi = $hostApi | default .api | default $api -}}
  {{- else -}}
    {{- $drivers = append $drivers (dict "use" $use "api" (.api | default $api) "options" $options) -}}
  {{- end -}}
{{- end -}}
{{- if $devices -}}
  {{- $drivers = prepend $drivers (dict "use" "host" "api" ($hostApi | default $api) "options" (dict "devices" $devices)) -}}
{{- end -}}
{{- range $drivers -}}
  {{- if eq .use "host" -}}
    {{- $_ := set .options "domain" (.options.domain | default $config.domain | default "devic.es" | toString) -}}
  {{- end -}}
{{- end -}}
{{- toJson $drivers -}}
{{- end -}}

{{/* Takes the config's top level. If it is another tool's file, gives the driver that it goes to. NVIDIA's may lack `version`. */}}
{{- define "kubeplug.driverOfFormat" -}}
{{- $use := hasKey . "version" | ternary "nvidia" "" -}}
{{- range pick . "flags" "sharing" "imex" "exclude" -}}
  {{- if not (has (toJson .) (list "null" "{}" "[]" `""`)) }}{{ $use = "nvidia" }}{{ end -}}
{{- end -}}
{{- hasKey . "resourcelist" | ternary "sriov" (hasKey . "configlist" | ternary "rdma" $use) -}}
{{- end -}}

{{/* Gives text if kubeplug reads a switch's value as true. */}}
{{- define "kubeplug.isOn" -}}
{{- if has (toString . | lower) (list "true" "t" "yes" "on" "1") }}true{{ end -}}
{{- end -}}

{{/*
Takes a list of a value and, optionally, the key for which bare text stands. Gives a JSON list of mappings, read as
kubeplug reads them: one value is a list of one, and keys ignore case, '-' and '_'.
*/}}
{{- define "kubeplug.mappings" -}}
{{- $value := first . }}{{ $shorthand := last . }}{{ $items := list -}}
{{- range kindIs "slice" $value | ternary $value (list $value) -}}
  {{- if kindIs "map" . -}}
    {{- $item := dict -}}
    {{- range $key, $inner := . -}}
      {{- $_ := set $item (regexReplaceAll "[-_]" (lower (trim $key)) "") (kindIs "string" $inner | ternary (trim (toString $inner)) $inner) -}}
    {{- end -}}
    {{- $items = append $items $item -}}
  {{- else if and (kindIs "string" .) (kindIs "string" $shorthand) -}}
    {{- $items = append $items (dict $shorthand (trim .)) -}}
  {{- end -}}
{{- end -}}
{{- toJson $items -}}
{{- end -}}

{{/* Takes the host driver's options. Gives text if they ask for what only CDI can carry. */}}
{{- define "kubeplug.setsOwnership" -}}
{{- range include "kubeplug.mappings" (list .devices) | fromJsonArray -}}
  {{- range include "kubeplug.mappings" (list .groups) | fromJsonArray -}}
    {{- range pick . "uid" "gid" "mode" "supplementalgroups" -}}
      {{- if not (has (toJson .) (list "null" "[]")) }}true{{ end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes the root context. Gives text if the pods may write claims' status.devices, which of the built-in drivers only `simulated` does. */}}
{{- define "kubeplug.writesDeviceStatus" -}}
{{- $drivers := (include "kubeplug.sharedNeeds" . | fromJson).draDrivers }}{{ $wanted := .Values.dra.deviceStatus -}}
{{- if not (kindIs "bool" $wanted) -}}
  {{- range $drivers }}{{ $wanted = or $wanted (has (include "kubeplug.driverKind" .) (list "custom" "simulated")) }}{{ end -}}
{{- end -}}
{{- if and $drivers $wanted }}true{{ end -}}
{{- end -}}

{{/* Takes the host driver's options, hostPaths and ConfigKey. A path that the pod cannot see would give no device. */}}
{{- define "kubeplug.requireVisiblePaths" -}}
{{- $visible := concat (list "/dev" "/sys") (index . 1 | default list) -}}
{{- range include "kubeplug.mappings" (list (first .).devices) | fromJsonArray -}}
  {{- range include "kubeplug.mappings" (list .groups) | fromJsonArray -}}
    {{- range include "kubeplug.mappings" (list .paths "path") | fromJsonArray -}}
      {{- $path := toString .path | clean }}{{ $seen := not (isAbs $path) -}}
      {{- range $visible -}}
        {{- $seen = or $seen (hasPrefix (print (clean . | trimSuffix "/") "/") (print $path "/")) -}}
      {{- end -}}
      {{- if not $seen -}}
        {{- fail (printf "%s: the pods see only the node's /dev and /sys, and not %q; add a directory that holds it to hostPaths" (last $) $path) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
