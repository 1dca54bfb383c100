# The objects' name, in place of nodeport. The two mean the same, and the second wins.
nameOverride: ""
fullnameOverride: ""
# For every object and pod.
commonLabels: {}

image:
  # The name in the archive that `cargo xtask dist` makes.
  repository: localhost/nodeport
  # Defaults to the chart's appVersion.
  tag: ""
  # Such as sha256:0123…; the tag is then only for the reader.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
# Added to those, under the name that other charts use.
imagePullSecrets: []

# Where nodes reach the API server. Set it where no kube-proxy serves the `kubernetes` ClusterIP.
apiServer:
  host: ""
  port: 6443

# Flags of `nodeport run`, without their dashes, such as {mode: tc, serve: "node-ports,load-balancers"}.
flags: {}
# Further variables for the agents and the removal, as in a container's `env`.
extraEnv: []

serviceAccount:
  create: true
  # Defaults to the objects' name.
  name: ""
  annotations: {}

# Lets `explain` name the process behind a host socket. The agent then shares the node's PID
# namespace, reads its /etc/passwd, and gets CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH.
nameHostProcesses: false

# Mounts a bpffs on nodes that have none, from a privileged init container.
mountBpffs: true

# Adds CAP_SYS_RESOURCE, which Linux 5.10 needs to raise RLIMIT_MEMLOCK. `auto` leaves it out only
# where Helm can see that every node has a later kernel.
raiseMemlock: auto

# The maps count as the pod's memory, and grow with flows and CPUs. docs/install.md has the figures.
resources:
  requests:
    cpu: 50m
    memory: 192Mi
  limits:
    memory: 1Gi

# How many nodes update at once.
maxSurge: 10%
# A DaemonSet's. With maxUnavailable or OnDelete, the old agent stops before the new one is verified.
updateStrategy: {}
minReadySeconds: 0

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
podAnnotations: {}
podLabels: {}
seLinuxOptions: {}

# Guards against new hard-coded node ports that are reserved, or outside the static band. Needs Kubernetes 1.30.
admissionPolicy:
  enabled: false
  # Warn or Deny.
  action: Warn
  # The API server's --service-node-port-range.
  nodePortRange: 30000-32767

metrics:
  # A headless Service that declares the port `metrics`.
  service:
    enabled: true
    annotations: {}

# These two need the Prometheus Operator. An empty namespace is the release's.
podMonitor:
  enabled: false
  namespace: ""
  labels: {}
  interval: ""
  relabelings: []
  metricRelabelings: []
prometheusRule:
  enabled: false
  namespace: ""
  labels: {}
  # Added to every alert.
  alertLabels: {}
  # The names of alerts to leave out.
  disabled: []

# A ConfigMap for Grafana's sidecar, with the label grafana_dashboard.
dashboard:
  enabled: false
  namespace: ""
  labels: {}
  annotations: {}

uninstall:
  # Whether the removal hooks are rendered. `auto` has them only where Helm talks to the cluster:
  # whatever applies the output of `helm template` would run them at once.
  enabled: auto
  # The nodes to clean. A node that the agents have left still has its pins, so this is not narrowed
  # with the selector above.
  nodeSelector:
    kubernetes.io/os: linux
  # When to give up and name the nodes left over; 4m if empty. Keep it below Helm's --timeout.
  timeout: ""
  # For the one pod that directs the removal. It must not tolerate a node that is down.
  tolerations:
    - key: node-role.kubernetes.io/control-plane
      operator: Exists
    - key: CriticalAddonsOnly
      operator: Exists
