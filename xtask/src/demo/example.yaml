apiVersion: v1
kind: Service
metadata:
  name: example
spec:
  type: NodePort
  ports:
    - {name: http, port: 80, targetPort: 8080, nodePort: 30081}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: example
  labels:
    kubernetes.io/service-name: example
addressType: IPv4
ports:
  - {name: http, port: 8080}
endpoints:
