{{- $account := .Values.serviceAccount | default dict }}
{{- if dig "create" true $account }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "nodeport.metadata" (dict "root" . "name" $account.name "annotations" $account.annotations) | nindent 2 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "nodeport.metadata" (dict "root" . "clusterWide" true) | nindent 2 }}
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
metadata: {{- include "nodeport.metadata" (dict "root" . "clusterWide" true) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "nodeport.name" . | toYaml }}
subjects:
  - kind: ServiceAccount
    name: {{ include "nodeport.serviceAccount" . | toYaml }}
    namespace: {{ .Release.Namespace | quote }}
