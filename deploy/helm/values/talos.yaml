# Talos keeps the kubelet's usual directories. Its /etc is read-only, so CDI specs go below /run.
kubeletRoot: /var/lib/kubelet
pluginDirectory: /var/lib/kubelet/device-plugins
# Where a machine patch sets containerd's cdi_spec_dirs, name one of those, usually /var/cdi/dynamic.
cdiDirectory: /var/run/cdi
