# Eight simulated GPUs on every node, served through DRA.
apiVersion: v1
kind: ServiceAccount
metadata: {name: simulated-gpus, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: simulated-gpus}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch, update]}
  - apiGroups: [resource.k8s.io] # From 1.36, a claim's status needs this too.
    resources: [resourceclaims/driver]
    resourceNames: [gpu.example.com]
    verbs: ["associated-node:patch", "associated-node:update"]
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: simulated-gpus}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: simulated-gpus}
subjects: [{kind: ServiceAccount, name: simulated-gpus, namespace: default}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: simulated-gpus, namespace: default}
spec:
  selector: {matchLabels: {app: simulated-gpus}}
  updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  minReadySeconds: 3 # The old pod stays until the kubelet has found the new one.
  template:
    metadata: {labels: {app: simulated-gpus}}
    spec:
      serviceAccountName: simulated-gpus
      containers:
        - name: kubeplug
          image: kubeplug:latest
          imagePullPolicy: IfNotPresent
          command: [kubeplug, run, --api, dra, --driver, "{use: simulated, options: {overrides: /etc/pod/annotations}}"]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: checkpoint, mountPath: /var/lib/kubelet/plugins/gpu.example.com}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: pod, mountPath: /etc/pod}
      volumes:
        - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry}}
        - {name: checkpoint, hostPath: {path: /var/lib/kubelet/plugins/gpu.example.com, type: DirectoryOrCreate}}
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - name: pod
          downwardAPI: {items: [{path: annotations, fieldRef: {fieldPath: metadata.annotations}}]}
