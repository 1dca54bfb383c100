{{/*
Names do not follow the release's: a node has room for one installation, so a cluster has for one release.
Values that the first release lacked may be absent, as after `helm upgrade --reuse-values`.
*/}}

{{- define "nodeport.name" -}}
{{ .Values.fullnameOverride | default .Values.nameOverride | default "nodeport" }}
{{- end }}

{{- define "nodeport.serviceAccount" -}}
{{ (.Values.serviceAccount).name | default (include "nodeport.name" .) }}
{{- end }}

{{/* Helm reads a file's numbers as floats, and would print a million as 1e+06. */}}
{{- define "nodeport.text" -}}
{{- if kindIs "slice" . }}{{ join "," . }}
{{- else if and (kindIs "float64" .) (eq (floor .) (float64 .)) }}{{ int64 . }}
{{- else }}{{ . }}
{{- end }}
{{- end }}

{{/* Merges a list of maps, the first winning, into the strings that Kubernetes wants. */}}
{{- define "nodeport.strings" -}}
{{- $all := dict }}
{{- range reverse . }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}{{ $_ := set $all $key (include "nodeport.text" $value) }}{{ end }}
{{- end }}
{{- end }}
{{- toYaml $all }}
{{- end }}

{{/* The plugin and the removal find pods by the name label, so no value changes it. */}}
{{- define "nodeport.labels" -}}
{{- $own := dict "app.kubernetes.io/name" (print "nodeport" (.part | default "")) }}
{{- include "nodeport.strings" (list $own .labels .root.Values.commonLabels) }}
{{- end }}

{{/* Takes `root`, and may take `name`, `part` (a suffix), `labels`, `annotations`, and `namespace` or `clusterWide`. */}}
{{- define "nodeport.metadata" -}}
name: {{ .name | default (print (include "nodeport.name" .root) (.part | default "")) | toYaml }}
{{- if not .clusterWide }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
{{- end }}
labels: {{- include "nodeport.labels" . | nindent 2 }}
{{- with .annotations }}
annotations: {{- include "nodeport.strings" (list .) | nindent 2 }}
{{- end }}
{{- end }}

{{- define "nodeport.listenPort" -}}
{{ (.Values.flags).listen | default ":10286" | splitList ":" | last }}
{{- end }}

{{/*
Not empty if the removal hooks are wanted. Whatever applies a rendering would take them for ordinary
objects, and remove what it installs. `lookup` finds nothing unless Helm itself talks to the cluster.
*/}}
{{- define "nodeport.hasHooks" -}}
{{- $wanted := dig "enabled" "auto" (.Values.uninstall | default dict) }}
{{- if kindIs "bool" $wanted }}{{ if $wanted }}true{{ end }}
{{- else if lookup "v1" "Service" "default" "" }}true
{{- end }}
{{- end }}

{{/* Not empty unless the user has declined, or Helm can see that every node has Linux 5.11 or later. */}}
{{- define "nodeport.raisesMemlock" -}}
{{- if kindIs "bool" .Values.raiseMemlock }}{{ if .Values.raiseMemlock }}true{{ end }}
{{- else }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- if regexMatch `^($|5\.10\b)` (dig "status" "nodeInfo" "kernelVersion" "" .) }}true{{ end }}
{{- else }}true
{{- end }}
{{- end }}
{{- end }}

{{/* By default the old agent stops only once the new one has synced and its programs have passed the verifier. */}}
{{- define "nodeport.updateStrategy" -}}
{{- $given := .Values.updateStrategy | default dict }}
type: {{ $given.type | default "RollingUpdate" }}
{{- if ne ($given.type | default "") "OnDelete" }}
{{- $unavailable := ($given.rollingUpdate).maxUnavailable | default 0 }}
{{- $surge := dig "rollingUpdate" "maxSurge" (empty $unavailable | ternary .Values.maxSurge 0) $given }}
{{- if eq (empty $surge) (empty $unavailable) }}
{{- fail "updateStrategy.rollingUpdate needs exactly one of maxSurge and maxUnavailable above 0" }}
{{- end }}
rollingUpdate:
  maxSurge: {{ $surge }}
  maxUnavailable: {{ $unavailable }}
{{- end }}
{{- end }}
