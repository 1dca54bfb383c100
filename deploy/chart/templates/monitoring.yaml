{{- $port := include "nodeport.listenPort" . }}
{{- if dig "service" "enabled" true (.Values.metrics | default dict) }}
apiVersion: v1
kind: Service
metadata: {{- include "nodeport.metadata" (dict "root" . "part" "-metrics" "annotations" ((.Values.metrics).service).annotations) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: nodeport
  ports:
    - name: metrics
      port: {{ $port }}
{{- end }}

{{- with .Values.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "nodeport.metadata" (dict "root" $ "namespace" .namespace "labels" .labels) | nindent 2 }}
spec:
  namespaceSelector:
    matchNames: [{{ $.Release.Namespace | quote }}]
  selector:
    matchLabels:
      app.kubernetes.io/name: nodeport
  podMetricsEndpoints:
    - path: /metrics
      {{- with .interval }}
      interval: {{ . }}
      {{- end }}
      relabelings:
        {{- /* A pod that surges cannot declare a port, so the address is put together here. */}}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip]
          regex: "([^:]+)"
          targetLabel: __address__
          replacement: "$1:{{ $port }}"
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_ip]
          regex: "(.*:.*)"
          targetLabel: __address__
          replacement: "[$1]:{{ $port }}"
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        - action: replace
          targetLabel: job
          replacement: nodeport
        {{- /* The counters are the node's. This keeps one target for it, and one series, through an update. */}}
        - action: labeldrop
          regex: pod|container
        {{- with .relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .metricRelabelings }}
      metricRelabelings: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}

{{- with .Values.prometheusRule }}
{{- if .enabled }}
{{- $group := first ($.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $unmatched := .disabled | default list }}
{{- $rules := list }}
{{- range $rule := $group.rules }}
{{- if has $rule.alert $unmatched }}
{{- $unmatched = without $unmatched $rule.alert }}
{{- else }}
{{- $labels := include "nodeport.strings" (list $.Values.prometheusRule.alertLabels $rule.labels) | fromYaml }}
{{- $rules = append $rules (set $rule "labels" $labels) }}
{{- end }}
{{- end }}
{{- with $unmatched }}{{ fail (print "prometheusRule.disabled: there is no alert named " (join ", " .)) }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "nodeport.metadata" (dict "root" $ "namespace" .namespace "labels" .labels) | nindent 2 }}
spec:
  groups: {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
{{- end }}

{{- with .Values.dashboard }}
{{- if .enabled }}
{{- $labels := merge (dict) (.labels | default dict) (dict "grafana_dashboard" "1") }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "nodeport.metadata" (dict "root" $ "part" "-dashboard" "namespace" .namespace "labels" $labels "annotations" .annotations) | nindent 2 }}
data:
  nodeport.json: | {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
