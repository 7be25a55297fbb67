# Multus hands the claim's VF to the SR-IOV CNI, which moves its interface into the pod.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: fabric
  namespace: default
  annotations: {k8s.v1.cni.cncf.io/resourceName: example.com/vf}
spec:
  config: '{"cniVersion": "1.0.0", "type": "sriov", "ipam": {"type": "host-local", "subnet": "192.0.2.0/24"}}'
