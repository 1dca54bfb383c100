{{- define "nodeport.image" -}}
{{- $tagged := printf "%s:%s" .Values.image.repository (include "nodeport.text" (.Values.image.tag | default .Chart.AppVersion)) -}}
image: {{ list $tagged .Values.image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* What every pod has. None depends on the pod network or on cluster DNS. */}}
{{- define "nodeport.pod" -}}
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | quote }}
{{- with concat (.Values.image.pullSecrets | default list) (.Values.imagePullSecrets | default list) | uniq }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
securityContext:
  seccompProfile:
    type: RuntimeDefault
  {{- with .Values.seLinuxOptions }}
  seLinuxOptions: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Takes the capabilities to keep. */}}
{{- define "nodeport.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: [{{ join ", " . }}]
    {{- else }}
  runAsNonRoot: true
  runAsUser: 65534
    {{- end }}
{{- end }}

{{/*
Ends inside `env`, for the caller to go on. The ConfigMap is how the plain manifest is configured.
The pins are not under /sys, where the runtimes' AppArmor profile forbids writing.
*/}}
{{- define "nodeport.environment" -}}
envFrom:
  - configMapRef:
      name: {{ include "nodeport.name" . | toYaml }}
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
  {{- with .Values.apiServer.host }}
  - name: KUBERNETES_SERVICE_HOST
    value: {{ . | quote }}
  - name: KUBERNETES_SERVICE_PORT
    value: {{ $.Values.apiServer.port | quote }}
  {{- end }}
  {{- range .Values.extraEnv }}
  - name: {{ .name | quote }}
    {{- if .valueFrom }}
    valueFrom: {{- toYaml .valueFrom | nindent 6 }}
    {{- else }}
    value: {{ include "nodeport.text" (dig "value" "" .) | quote }}
    {{- end }}
  {{- end }}
{{- end }}

{{- define "nodeport.stateMounts" -}}
- name: bpffs
  mountPath: /host/bpf
- name: run
  mountPath: /run/nodeport
{{- end }}

{{- define "nodeport.stateVolumes" -}}
- name: bpffs
  hostPath:
    path: /sys/fs/bpf
    type: Directory
- name: run
  hostPath:
    path: /run/nodeport
    type: DirectoryOrCreate
{{- end }}
