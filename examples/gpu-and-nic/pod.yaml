# A pod with a GPU and a VF that are under the same PCIe root complex.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: gpu-and-nic, namespace: default}
spec:
  spec:
    devices:
      requests:
        - {name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}
        - {name: nic, exactly: {deviceClassName: vf.example.com}}
      constraints:
        - matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-and-nic
  namespace: default
  annotations: {k8s.v1.cni.cncf.io/networks: fabric}
spec:
  resourceClaims: [{name: devices, resourceClaimTemplateName: gpu-and-nic}]
  containers:
    - name: app
      image: busybox:1
      command: [sh, -c, "trap exit TERM; sleep 99999 & wait"]
      resources: {claims: [{name: devices}]}
