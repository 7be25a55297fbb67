# k3s keeps the kubelet's usual directories, whatever its --data-dir.
kubeletRoot: /var/lib/kubelet
pluginDirectory: /var/lib/kubelet/device-plugins
