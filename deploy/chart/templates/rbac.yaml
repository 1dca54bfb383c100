apiVersion: v1
kind: ServiceAccount
metadata: {{- include "nodeport.metadata" (dict "name" "nodeport" "namespace" .Release.Namespace) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "nodeport.metadata" (dict "name" "nodeport") | nindent 2 }}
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
metadata: {{- include "nodeport.metadata" (dict "name" "nodeport") | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: nodeport
subjects:
  - kind: ServiceAccount
    name: nodeport
    namespace: {{ .Release.Namespace | quote }}
