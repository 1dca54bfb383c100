{{- $capabilities := list "BPF" "NET_ADMIN" "PERFMON" }}
{{- $strategy := include "nodeport.updateStrategy" . | trim }}
{{- if include "nodeport.raisesMemlock" . }}
{{- $capabilities = append $capabilities "SYS_RESOURCE" }}
{{- end }}
{{- if .Values.nameHostProcesses }}
{{- $capabilities = concat $capabilities (list "SYS_PTRACE" "DAC_READ_SEARCH") }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "nodeport.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeport
  updateStrategy: {{- $strategy | nindent 4 }}
  {{- with .Values.minReadySeconds }}
  minReadySeconds: {{ int64 . }}
  {{- end }}
  template:
    metadata:
      labels: {{- include "nodeport.labels" (dict "root" . "labels" .Values.podLabels) | nindent 8 }}
      annotations: {{- include "nodeport.strings" (list (dict "kubectl.kubernetes.io/default-container" "agent") .Values.podAnnotations) | nindent 8 }}
    spec:
      serviceAccountName: {{ include "nodeport.serviceAccount" . | toYaml }}
      {{- include "nodeport.pod" . | nindent 6 }}
      {{- if .Values.nameHostProcesses }}
      hostPID: true
      {{- end }}
      nodeSelector: {{- include "nodeport.strings" (list .Values.nodeSelector) | nindent 8 }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- if .Values.mountBpffs }}
      initContainers:
        - name: mount-bpffs
          {{- include "nodeport.image" . | nindent 10 }}
          args: [lifecycle, mount-bpffs, /host/bpf]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          # Kubernetes passes a mount on to the node only from a privileged container.
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: bpffs
              mountPath: /host/bpf
              mountPropagation: Bidirectional
      {{- end }}
      containers:
        - name: agent
          {{- include "nodeport.image" . | nindent 10 }}
          args:
            - run
            {{- /* Not as variables, of which a miswritten one would be ignored. */}}
            {{- range $flag, $value := .Values.flags }}
            {{- /* Unquoted, YAML reads on and off as booleans. */}}
            {{- $text := include "nodeport.text" $value }}
            {{- if kindIs "bool" $value }}{{ $text = ternary "on" "off" $value }}{{ end }}
            - {{ printf "--%s=%s" $flag $text | quote }}
            {{- end }}
          {{- /* On the host's network, a declared port would keep the surge pod off the node. */}}
          {{- if not ((fromYaml $strategy).rollingUpdate).maxSurge }}
          ports:
            - name: metrics
              containerPort: {{ include "nodeport.listenPort" . }}
          {{- end }}
          {{- include "nodeport.environment" . | nindent 10 }}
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
          resources: {{- toYaml .Values.resources | nindent 12 }}
          {{- include "nodeport.confined" $capabilities | nindent 10 }}
          volumeMounts:
            {{- include "nodeport.stateMounts" . | nindent 12 }}
            - name: probe
              mountPath: /run/probe
            # For the cgroup, and so the pod, that a host socket belongs to.
            - name: cgroups
              mountPath: /sys/fs/cgroup
              readOnly: true
              {{- if semverCompare ">=1.31.0-0" .Capabilities.KubeVersion.Version }}
              recursiveReadOnly: IfPossible
              {{- end }}
            {{- if .Values.nameHostProcesses }}
            - name: users
              mountPath: /etc/passwd
              readOnly: true
            {{- end }}
      volumes:
        {{- include "nodeport.stateVolumes" . | nindent 8 }}
        - name: probe
          emptyDir: {}
        - name: cgroups
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
        {{- if .Values.nameHostProcesses }}
        - name: users
          hostPath:
            path: /etc/passwd
            type: File
        {{- end }}
