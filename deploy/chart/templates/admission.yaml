{{- $policy := .Values.admissionPolicy | default dict }}
{{- if $policy.enabled }}
{{- $range := splitList "-" ($policy.nodePortRange | default "30000-32767") }}
{{- $first := atoi (first $range) }}
{{- $size := add1 (sub (atoi (last $range)) $first) }}
{{- if lt $size 16 }}{{ fail "admissionPolicy.nodePortRange needs at least 16 ports to have a static band" }}{{ end }}
{{- $last := add $first -1 (min 128 (max 16 (div $size 32))) }}
{{- $flags := .Values.flags | default dict }}
{{- $listen := include "nodeport.listenPort" . }}
{{- $extra := include "nodeport.text" (dig "extra-reserved-ports" "" $flags) }}
{{- $listed := include "nodeport.text" (dig "reserved-ports" "22,2379,2380,6443,10250" $flags) }}
{{- $reserved := list }}
{{- range printf "%s,%s,%s" $listed $extra $listen | nospace | splitList "," | compact }}
{{- $reserved = append $reserved (list (splitList "-" . | first | atoi) (splitList "-" . | last | atoi)) }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "nodeport.metadata" (dict "root" . "clusterWide" true) | nindent 2 }}
spec:
  # A fault in an expression must not stop every deployment.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [services]
  matchConditions:
    # The placeholders of `nodeport reclaim` are of type ExternalName.
    - name: has-node-ports
      expression: object.spec.type in ['NodePort', 'LoadBalancer']
    - name: is-no-probe
      expression: >-
        !(request.dryRun && object.metadata.?generateName.orValue('') == 'nodeport-probe-')
  variables:
    # The allocator has filled in its own choices by now, but those have no field manager.
    - name: written
      expression: >-
        dyn(object.metadata).?managedFields.orValue([])
        .filter(manager, 'f:spec' in manager.fieldsV1).map(manager, manager.fieldsV1['f:spec'])
    - name: hardCoded
      expression: >-
        object.spec.ports.filter(port, has(port.nodePort) && variables.written.exists(spec,
        'f:nodePort' in spec[?'f:ports'][?('k:{"port":' + string(port.port) + ',"protocol":"' + port.protocol + '"}')].orValue({})
        )).map(port, port.nodePort)
        + (has(object.spec.healthCheckNodePort) && variables.written.exists(spec, 'f:healthCheckNodePort' in spec)
        ? [object.spec.healthCheckNodePort] : [])
    - name: added
      expression: >-
        variables.hardCoded.filter(number, oldObject == null
        || !(oldObject.spec.?ports.orValue([]).exists(port, port.?nodePort.orValue(0) == number)
        || oldObject.spec.?healthCheckNodePort.orValue(0) == number))
    - name: reserved
      expression: >-
        variables.added.filter(number, {{ toJson $reserved }}.exists(span, number >= span[0] && number <= span[1]))
    - name: outside
      expression: variables.added.filter(number, number < {{ $first }} || number > {{ $last }})
  validations:
    - expression: size(variables.reserved) == 0
      messageExpression: >-
        'node port ' + string(variables.reserved[0])
        + ' is reserved for the nodes themselves; choose another from {{ $first }}-{{ $last }}, or leave it out'
    - expression: size(variables.outside) == 0 || size(variables.reserved) > 0
      messageExpression: >-
        'node port ' + string(variables.outside[0])
        + ' is outside the static band, so another Service may get it first; choose one from {{ $first }}-{{ $last }}, or leave it out'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "nodeport.metadata" (dict "root" . "clusterWide" true) | nindent 2 }}
spec:
  policyName: {{ include "nodeport.name" . | toYaml }}
  validationActions: [{{ $policy.action | default "Warn" }}]
{{- end }}
