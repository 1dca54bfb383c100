{{- /*
Forwarding outlives the agents, so removal is work of its own. The Job deletes the agents' DaemonSet
and waits for the DaemonSet here, whose pods unpin a node only after its agent has gone for good.
*/ -}}
{{- define "nodeport.hook" -}}
{{ include "nodeport.metadata" (dict "root" . "part" "-uninstall") }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- define "nodeport.removalEnvironment" -}}
{{ include "nodeport.environment" . }}
  - name: NODEPORT_DAEMON_SET
    value: {{ include "nodeport.name" . | toYaml }}
{{- end }}
{{- if include "nodeport.hasHooks" . }}
{{- $name := print (include "nodeport.name" .) "-uninstall" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "nodeport.hook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "nodeport.hook" . | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ include "nodeport.name" . | toYaml }}]
    verbs: [get, delete]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ $name }}]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "nodeport.hook" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "nodeport.hook" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeport-uninstall
  template:
    metadata:
      labels: {{- include "nodeport.labels" (dict "root" . "part" "-uninstall") | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "nodeport.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 5
      nodeSelector: {{- include "nodeport.strings" (list .Values.uninstall.nodeSelector) | nindent 8 }}
      tolerations:
        - operator: Exists
      initContainers:
        - name: clean-node
          {{- include "nodeport.image" . | nindent 10 }}
          args: [lifecycle, clean-node]
          {{- include "nodeport.removalEnvironment" . | nindent 10 }}
          {{- include "nodeport.confined" (list "BPF" "NET_ADMIN") | nindent 10 }}
          volumeMounts: {{- include "nodeport.stateMounts" . | nindent 12 }}
      containers:
        # A ready pod means a clean node.
        - name: done
          {{- include "nodeport.image" . | nindent 10 }}
          args: [lifecycle, idle]
          {{- include "nodeport.confined" list | nindent 10 }}
      volumes: {{- include "nodeport.stateVolumes" . | nindent 8 }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "nodeport.hook" . | nindent 2 }}
    helm.sh/hook-weight: "2"
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "nodeport.labels" (dict "root" . "part" "-removal") | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      {{- include "nodeport.pod" . | nindent 6 }}
      nodeSelector: {{- include "nodeport.strings" (list .Values.uninstall.nodeSelector) | nindent 8 }}
      tolerations: {{- toYaml .Values.uninstall.tolerations | nindent 8 }}
      containers:
        - name: remove
          {{- include "nodeport.image" . | nindent 10 }}
          args: [lifecycle, remove]
          {{- include "nodeport.removalEnvironment" . | nindent 10 }}
            {{- with .Values.uninstall.timeout }}
            - name: NODEPORT_REMOVAL_TIMEOUT
              value: {{ . | quote }}
            {{- end }}
          {{- include "nodeport.confined" list | nindent 10 }}
{{- end }}
