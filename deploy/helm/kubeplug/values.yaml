# kubeplug's config file: its keys, or its whole text (--set-file config=FILE).
# One that lists neither devices nor drivers serves /dev/fuse and /dev/net/tun, so `--set config.api=dra` is enough.
# Among keys, quote IDs and serials, because Helm reads 0403 as 259. Text is passed on as it is.
config:
#  domain: example.com
#  devices:
#    - name: zigbee
#      groups:
#        - each: true
#          usb: [{vendor: "10c4", product: "ea60", node: tty, mountPath: /dev/zigbee}]
# Or, as in NVIDIA's chart, named configs, of which each Node's label nvidia.com/device-plugin.config chooses one:
#  map: {default: {version: v1}, mixed: {version: v1, flags: {migStrategy: mixed}}}
#  name: "" # A ConfigMap of your own, in place of `map`.
#  default: "" # For a Node without the label.
#  fallbackStrategies: [named, single] # With neither. There is also `empty`.
#  label: "" # Another label.

# A DaemonSet for each kind of node, in place of the one. Each is laid over the top-level values, as a further values
# file is. Of the profiles that match a node, only the first by name serves there, so name a catch-all `zz`.
profiles: {}
#  gpu:
#    nodeSelector: {example.com/kind: gpu}
#    config: {drivers: [nvidia]}

# Before an install or upgrade, a pod runs `kubeplug validate` on each config, and a bad one fails it.
validation:
  enabled: true
  nodeSelector: {} # It prefers the nodes of `nodeSelector`, and runs on any.
  tolerations: [] # Besides the control plane's, and those of `tolerations` that have a key.

# Running pods reload a changed config. With true they are replaced too.
restartOnConfigChange: false

# Files to put beside the config, by name, such as the fpga.py of `use: fpga.py:Fpga`. A change replaces the pods.
files: {}

image:
  repository: localhost/kubeplug
  tag: "" # The chart's appVersion.
  digest: "" # Beats the tag.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Directories on the node.
kubeletRoot: /var/lib/kubelet # The kubelet's --root-dir.
pluginDirectory: /var/lib/kubelet/device-plugins # Needed under DRA too. Stays here when --root-dir moves.
cdiDirectory: /var/run/cdi # One of the container runtime's cdi_spec_dirs.
# Mounts that for a device plugin whose driver gives hooks, mount options or owners, which go by CDI.
# DRA, and a config with uid, gid, mode, supplementalGroups or nonRoot, get it anyway.
mountCdiDirectory: false
hostPaths: [] # Those that the config's paths need besides /dev and /sys. Mounted read-only.

# Unset, the pods are privileged only for the drivers nvidia and amd, and for intel under DRA.
privileged:

# These apply only if a driver is, or was, served through DRA.
dra:
  # DRA drivers that the config no longer has, such as [host.old.example.com]. The pods keep what those need to release
  # their last claims; "*" is any driver of your own. Unset, an upgrade carries them over from the running DaemonSet.
  # [] drops them.
  formerDrivers:
  deviceClasses: true
  # Lets pods ask for the classes under resources.limits, where the gate DRAExtendedResource is on.
  extendedResources: true
  # Resources that the config does not name, such as your own driver's or MIG profiles, to make classes for:
  # [{driver: fpga.example.com, resource: example.com/fpga}]
  extraResources: []
  # What `kubeplug classes` prints for a driver of your own (--set-file dra.classes=FILE), or a list of DeviceClasses.
  # Each replaces the chart's own of that name.
  classes: []
  # Lets the pods write what a driver reports to claims' status.devices. Unset, only with `simulated` or a driver of your own.
  deviceStatus:
  # Describes its devices to each container in a file, as KubeVirt reads it.
  deviceMetadata: false
  # Keeps each node's pod to that node's ResourceSlices, and to its devices in a claim's status.
  admissionPolicy: true
  # Without it, a container that uses several requests may see the variables of only one.
  readPods: true

# Where the drivers' labels go. They stay after an uninstall; docs/labels.md says how to remove them.
nodeLabels:
  featureFile: false # To Node Feature Discovery, which needs no rights.
  featureDirectory: /etc/kubernetes/node-feature-discovery/features.d
  onNode: false # Without it: each pod labels its own Node, and an admission policy keeps it to that.

# These apply only to a config with sharing.mps.
mps:
  root: /run/nvidia/mps
  # A DaemonSet that runs the control daemons. Unset, a config with `daemon: kubeplug` adds it, and upgrades keep it.
  daemon:

# Gives a device plugin a token with one right: to report faults and refused configs as Events. DRA always does.
events:
  enabled: false

logLevel: "" # debug, info, warning or error. Unset, the config's log-level or info.
logFormat: text
port: 8080 # For probes and metrics.

# These need the Prometheus operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's sidecar.
grafanaDashboard:
  enabled: false
  labels: {} # Unset, grafana_dashboard: "1".
  annotations: {}

nameOverride: "" # In place of kubeplug, or of the chart's alias, in names and labels.
fullnameOverride: "" # The objects' whole name.

# No CPU limit: throttling would slow the recovery from a restart of the kubelet.
resources:
  requests: {cpu: 10m, memory: 64Mi}
  limits: {memory: 128Mi}

# The new pod stands by, and takes over when the old one ends.
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}

priorityClassName: system-node-critical
# A ResourceQuota that admits that class. Unset, it is made on GKE outside kube-system, which needs it.
priorityQuota:
runtimeClassName: ""
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{operator: Exists}]
affinity: {}
podLabels: {}
podAnnotations: {}
securityContext: {} # Laid over the container's own.
env: []
volumes: []
volumeMounts: []
