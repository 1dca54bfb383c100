# Generated from deploy/chart by `cargo xtask manifest`. See docs/install.md.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodeport-uninstall
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nodeport-uninstall
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodeport-uninstall
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nodeport-uninstall
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [nodeport]
    verbs: [get, delete]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [nodeport-uninstall]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodeport-uninstall
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nodeport-uninstall
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: nodeport-uninstall
subjects:
  - kind: ServiceAccount
    name: nodeport-uninstall
    namespace: "kube-system"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodeport-uninstall
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nodeport-uninstall
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeport-uninstall
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeport-uninstall
    spec:
      serviceAccountName: nodeport-uninstall
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      terminationGracePeriodSeconds: 5
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      initContainers:
        - name: clean-node
          image: "localhost/nodeport:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [lifecycle, clean-node]
          envFrom:
            - configMapRef:
                name: nodeport
                optional: true
          env:
            - name: NODEPORT_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NODEPORT_PIN_DIR
              value: /host/bpf/nodeport
            - name: NODEPORT_RUN_DIR
              value: /run/nodeport
            - name: NODEPORT_DAEMON_SET
              value: nodeport
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN]
          volumeMounts:
            - name: bpffs
              mountPath: /host/bpf
            - name: run
              mountPath: /run/nodeport
      containers:
        # A ready pod means a clean node.
        - name: done
          image: "localhost/nodeport:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [lifecycle, idle]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            runAsNonRoot: true
            runAsUser: 65534
      volumes:
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
        - name: run
          hostPath:
            path: /run/nodeport
            type: DirectoryOrCreate
---
apiVersion: batch/v1
kind: Job
metadata:
  name: nodeport-uninstall
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nodeport-uninstall
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeport-removal
    spec:
      serviceAccountName: nodeport-uninstall
      restartPolicy: Never
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
        - key: CriticalAddonsOnly
          operator: Exists
      containers:
        - name: remove
          image: "localhost/nodeport:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [lifecycle, remove]
          envFrom:
            - configMapRef:
                name: nodeport
                optional: true
          env:
            - name: NODEPORT_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NODEPORT_PIN_DIR
              value: /host/bpf/nodeport
            - name: NODEPORT_RUN_DIR
              value: /run/nodeport
            - name: NODEPORT_DAEMON_SET
              value: nodeport
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            runAsNonRoot: true
            runAsUser: 65534
