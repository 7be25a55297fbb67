apiVersion: v2
name: kubeplug
description: Put hardware into Kubernetes pods, and keep it there through every restart.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.26.0-0"
keywords: [device-plugin, dra, usb, vfio, gpu]
