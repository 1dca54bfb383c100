# Generated from deploy/chart by `cargo xtask manifest`. See docs/install.md.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodeport
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nodeport
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodeport
  labels:
    app.kubernetes.io/name: nodeport
rules:
  - apiGroups: [""]
    resources: [services, nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodeport
  labels:
    app.kubernetes.io/name: nodeport
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nodeport
subjects:
  - kind: ServiceAccount
    name: nodeport
    namespace: "kube-system"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodeport
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nodeport
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeport
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nodeport
      annotations:
        kubectl.kubernetes.io/default-container: agent
    spec:
      serviceAccountName: nodeport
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
        - operator: Exists
      initContainers:
        - name: mount-bpffs
          image: "localhost/nodeport:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [lifecycle, mount-bpffs, /host/bpf]
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 50m
              memory: 192Mi
          # Kubernetes passes a mount on to the node only from a privileged container.
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: bpffs
              mountPath: /host/bpf
              mountPropagation: Bidirectional
      containers:
        - name: agent
          image: "localhost/nodeport:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - run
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
            - name: NODEPORT_PROBE_SOCKET
              value: /run/probe/socket
          # Two agents share the node's ports during an update, so each is asked on its own socket.
          readinessProbe:
            exec:
              command: [/nodeport, probe, ready]
            periodSeconds: 5
            timeoutSeconds: 10
          livenessProbe:
            exec:
              command: [/nodeport, probe, live]
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 50m
              memory: 192Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, PERFMON, SYS_RESOURCE]
          volumeMounts:
            - name: bpffs
              mountPath: /host/bpf
            - name: run
              mountPath: /run/nodeport
            - name: probe
              mountPath: /run/probe
            # For the cgroup, and so the pod, that a host socket belongs to.
            - name: cgroups
              mountPath: /sys/fs/cgroup
              readOnly: true
              recursiveReadOnly: IfPossible
      volumes:
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
        - name: run
          hostPath:
            path: /run/nodeport
            type: DirectoryOrCreate
        - name: probe
          emptyDir: {}
        - name: cgroups
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
---
apiVersion: v1
kind: Service
metadata:
  name: nodeport-metrics
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: nodeport-metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: nodeport
  ports:
    - name: metrics
      port: 10286
