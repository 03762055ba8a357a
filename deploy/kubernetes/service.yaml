# These two cover every Twinpool cluster of the namespace. A head gets traffic only while ready.
apiVersion: v1
kind: Service
metadata:
  name: twinpool
spec:
  selector:
    app: twinpool
    ray.io/node-type: head
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Only the HTTP port is open to other pods: NCCL's and gloo's have no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: twinpool
spec:
  podSelector:
    matchLabels: {app: twinpool}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: twinpool}
    - ports:
        - {port: 8000, protocol: TCP}
