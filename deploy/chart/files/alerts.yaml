# A Prometheus rule file. The chart's PrometheusRule holds it, and it also works alone.
groups:
  - name: nodeport
    rules:
      - alert: NodeportAgentDown
        expr: up{job="nodeport"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer"
          description: "The node forwards as last programmed and misses changes. Look at the agent's pod and its log."
      - alert: NodeportAgentsAbsent
        expr: (count(up{job="nodeport"}) or vector(0)) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus knows of no nodeport agent"
          description: "Either no pod runs, or none is scraped under the job nodeport."
      - alert: NodeportAgentNotReady
        expr: nodeport_ready == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} is not ready"
          description: "It has not listed everything, attached its hooks or written every port. /readyz says which."
      - alert: NodeportSourceFailing
        expr: nodeport_source_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot follow Services"
          description: "The node forwards by old Services. `nodeport status` has the API server's answer."
      - alert: NodeportHostFailing
        expr: nodeport_host_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot follow its network"
          description: "The node forwards by an old view of its devices and routes. `nodeport status` has the cause."
      - alert: NodeportWritesFailing
        expr: nodeport_write_failures > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot program {{ $value }} ports"
          description: "Those ports are not served, or keep old backends. `nodeport status` names them."
      - alert: NodeportHookMissing
        expr: nodeport_missing_hooks > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot attach {{ $value }} hooks"
          description: "Traffic by those devices is not served. `nodeport status` names them."
      - alert: NodeportHostRouteFailing
        expr: nodeport_host_route_failing == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot keep its nftables table or conntrack in order"
          description: "Flows on the host route may fail. `nodeport status` has the cause."
      - alert: NodeportTableNearlyFull
        expr: nodeport_table_used{table!="pending"} / nodeport_table_capacity > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.table }} table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: "Nothing new fits in a full table. For flows, raise --max-flows and the pod's memory limit."
      - alert: NodeportClientsTurnedAway
        expr: rate(nodeport_exceptions_total{reason=~"table_full|no_source_port|no_reply_port"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} turns clients away, as {{ $labels.reason }}"
          description: "A limit has been reached. `nodeport status` names the Service."
      - alert: NodeportPortCollision
        expr: nodeport_collisions > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A node port takes the traffic of a listener on {{ $labels.instance }}"
          description: "`nodeport status` names the port, and `nodeport explain` the listener."
      - alert: NodeportPortNotServed
        expr: nodeport_unserved_claims > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not serve {{ $value }} ports that Services ask for"
          description: "They are reserved, or another Service has them. `nodeport status` names them."
      - alert: NodeportBypassLeftOn
        expr: nodeport_bypass == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Bypass is still on at {{ $labels.instance }}"
          description: "New flows are left to kube-proxy, or to nothing. `nodeport bypass off` takes them again."
      - alert: NodeportBackendsFailing
        expr: >-
          sum by (service_namespace, service_name) (rate(nodeport_flows_refused_total{protocol="TCP"}[5m]) + rate(nodeport_flows_unanswered_total{protocol="TCP"}[5m]))
          / sum by (service_namespace, service_name) (rate(nodeport_flows_total{protocol="TCP"}[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of connections to {{ $labels.service_namespace }}/{{ $labels.service_name }} are refused or unanswered"
          description: "`nodeport explain` names the backends and the cause."
      - alert: NodeportBackendsPassedOver
        expr: max by (service_namespace, service_name) (nodeport_backends_passed_over) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service_namespace }}/{{ $labels.service_name }} has ready backends that do not answer"
          description: "New flows go to its other backends. `nodeport explain` names the silent ones."
