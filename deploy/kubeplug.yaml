# Rendered from the Helm chart by deploy/render. Set the image, then: kubectl apply -f kubeplug.yaml
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "kubeplug"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: "kubeplug"
    app.kubernetes.io/instance: "kubeplug"
    app.kubernetes.io/version: "0.2.0"
automountServiceAccountToken: false

---
apiVersion: v1
kind: ConfigMap
metadata:
  name: "kubeplug"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: "kubeplug"
    app.kubernetes.io/instance: "kubeplug"
    app.kubernetes.io/version: "0.2.0"
data:
  config.yaml: |
    devices:
    - groups:
      - count: 110
        paths:
        - path: /dev/fuse
      name: fuse
    - groups:
      - count: 110
        paths:
        - path: /dev/net/tun
      name: tun

---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "kubeplug"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: "kubeplug"
    app.kubernetes.io/instance: "kubeplug"
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: "kubeplug"
      app.kubernetes.io/instance: "kubeplug"
  updateStrategy:
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: kubeplug
        app.kubernetes.io/name: kubeplug
    spec:
      serviceAccountName: kubeplug
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      containers:
        - name: kubeplug
          image: "localhost/kubeplug:0.2.0"
          imagePullPolicy: IfNotPresent
          args: [run]
          env:
            - {name: KUBEPLUG_CONFIG, value: /etc/kubeplug/config.yaml}
            - {name: KUBEPLUG_KEEP_LAST_GOOD_CONFIG, value: "true"}
            - {name: KUBEPLUG_LISTEN, value: ":8080"}
            - {name: KUBEPLUG_LOG_FORMAT, value: text}
            - {name: KUBEPLUG_HOST_ROOT, value: /host}
            - {name: KUBEPLUG_KUBELET_ROOT, value: "/var/lib/kubelet"}
            - {name: KUBEPLUG_PLUGIN_DIRECTORY, value: "/var/lib/kubelet/device-plugins"}
            - {name: KUBEPLUG_PROFILE, value: "kube-system.kubeplug/"}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 1
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            limits:
              memory: 128Mi
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            privileged: false
            readOnlyRootFilesystem: true
            runAsUser: 0
            seccompProfile:
              type: RuntimeDefault
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/kubeplug, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - mountPath: /var/lib/kubelet/pod-resources
              name: pod-resources
              readOnly: true
            - mountPath: /var/lib/kubelet/device-plugins
              name: device-plugins
            - mountPath: /host/dev
              name: host-0
              readOnly: true
              recursiveReadOnly: IfPossible
            - mountPath: /host/sys
              name: host-1
              readOnly: true
              recursiveReadOnly: IfPossible
            - {name: mask, mountPath: /host/dev/shm, readOnly: true}
            - {name: mask, mountPath: /host/sys/fs, readOnly: true}
      volumes:
        - name: config
          configMap: {name: "kubeplug"}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}
        - name: host-0
          hostPath: {path: "/dev", type: Directory}
        - name: host-1
          hostPath: {path: "/sys", type: Directory}
        - name: mask
          emptyDir: {}
