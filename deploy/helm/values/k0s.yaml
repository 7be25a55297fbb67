# k0s moves the kubelet's root below its --data-dir. The device plugins' directory does not follow.
kubeletRoot: /var/lib/k0s/kubelet
pluginDirectory: /var/lib/kubelet/device-plugins
