apiVersion: apps/v1
kind: Deployment
metadata: {name: pool-reports}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: pool-reports}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pool-reports}
    spec:
      containers:
        - name: main
          image: dagdispatch-reports
          envFrom:
            - configMapRef: {name: pool-reports}
            - secretRef: {name: dagdispatch-storage, optional: true}
          resources:
            requests: {cpu: "2", memory: 1Gi}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: pool-reports}
spec:
  scaleTargetRef: {name: pool-reports}
  maxReplicaCount: 5
  triggers:
    - type: prometheus
      metadata:
        threshold: "2" # The slots of one worker, as in workers/reports.env.
        # The last line gives 0 for a queue that no run has used yet.
        # The backlog keeps one worker up, without which a task never gets its turn at a mutex.
        query: |
          max(
            dagdispatch_queue_startable{namespace="dagdispatch", queue="reports"}
            + dagdispatch_queue_in_flight{namespace="dagdispatch", queue="reports"} > 0
            or dagdispatch_queue_backlog{namespace="dagdispatch", queue="reports"} > bool 0
          )
          or 0 * max(dagdispatch_server_up{namespace="dagdispatch"} == 1)
