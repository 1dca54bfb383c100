apiVersion: v2
name: nodeport
description: An eBPF NodePort dataplane for Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
# The first release with surge updates for DaemonSets on by default.
kubeVersion: ">=1.22.0-0"
