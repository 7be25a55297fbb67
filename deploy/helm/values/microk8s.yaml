# MicroK8s keeps the kubelet's root in its snap, and links /var/lib/kubelet to it.
kubeletRoot: /var/snap/microk8s/common/var/lib/kubelet
# On a node without that link, this is wherever the device plugins' kubelet.sock is.
pluginDirectory: /var/lib/kubelet/device-plugins
