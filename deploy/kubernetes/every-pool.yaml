apiVersion: apps/v1
kind: Deployment
metadata: {name: every-pool}
spec:
  template:
    spec:
      # SIGTERM drains a worker. Make this longer than the longest task: one that outlasts it is
      # killed, and runs again.
      terminationGracePeriodSeconds: 3600
      containers:
        - name: main
          # Not `command`, which would replace the image's init process.
          args:
            - dagdispatch
            - worker
            - --health-host=0.0.0.0
            - --health-port=8080
