apiVersion: apps/v1
kind: Deployment
metadata: {name: dashboard}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: dashboard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: dashboard}
    spec:
      containers:
        - name: main
          image: dagdispatch-base
          envFrom: [{secretRef: {name: dagdispatch-storage, optional: true}}]
          args: [dagdispatch, dashboard, --host=0.0.0.0, --port=8080]
          env:
            - name: DAGDISPATCH_DASHBOARD_TOKEN
              valueFrom: {secretKeyRef: {name: dagdispatch, key: dashboard-token}}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
---
apiVersion: v1
kind: Service
metadata: {name: dashboard}
spec:
  selector: {app.kubernetes.io/name: dashboard}
  ports: [{name: http, port: 8080, targetPort: http}]
