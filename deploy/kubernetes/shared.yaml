# The runs' folders. If tasks pass each other no files, remove it, here and in every-pool.yaml.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: shared}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
