apiVersion: apps/v1
kind: Deployment
metadata: {name: pool-default}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: pool-default}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pool-default}
    spec:
      containers:
        - name: main
          image: dagdispatch-default
          envFrom:
            - configMapRef: {name: pool-default}
            - secretRef: {name: dagdispatch-storage, optional: true}
          resources:
            requests: {cpu: "4", memory: 1Gi}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: pool-default}
spec:
  scaleTargetRef: {name: pool-default}
  maxReplicaCount: 20
  triggers:
    - type: prometheus
      metadata:
        threshold: "4" # The slots of one worker, as in workers/default.env.
        # The last line gives 0 for a queue that no run has used yet.
        # The backlog keeps one worker up, without which a task never gets its turn at a mutex.
        query: |
          max(
            dagdispatch_queue_startable{namespace="dagdispatch", queue="default"}
            + dagdispatch_queue_in_flight{namespace="dagdispatch", queue="default"} > 0
            or dagdispatch_queue_backlog{namespace="dagdispatch", queue="default"} > bool 0
          )
          or 0 * max(dagdispatch_server_up{namespace="dagdispatch"} == 1)
