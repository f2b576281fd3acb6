apiVersion: apps/v1
kind: Deployment
metadata: {name: dispatcher}
spec:
  replicas: 2 # One leads, and the other stands by.
  selector:
    matchLabels: {app.kubernetes.io/name: dispatcher}
  template:
    metadata:
      labels: {app.kubernetes.io/name: dispatcher}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: dispatcher}
      containers:
        - name: main
          image: dagdispatch-base
          envFrom: [{secretRef: {name: dagdispatch-storage, optional: true}}]
          args: [dagdispatch, dispatcher, --metrics-host=0.0.0.0, --metrics-port=8080]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: dispatcher}
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: dispatcher}
