# Needs Redis, KEDA, Prometheus and the Secret "dagdispatch": see docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dagdispatch

resources:
  - ../../workers
  - dispatcher.yaml
  - dashboard.yaml
  - pool-default.yaml
  - pool-reports.yaml

patches:
  - path: every-process.yaml
    target: {kind: Deployment}
  - path: every-pool.yaml
    target: {kind: Deployment, name: pool-.*}
  - path: every-scaler.yaml
    target: {kind: ScaledObject}

# Built from workers/Dockerfile. Add a newName for where you pushed each.
images:
  - {name: dagdispatch-base, newTag: 0.1.0}
  - {name: dagdispatch-default, newTag: 0.1.0}
  - {name: dagdispatch-reports, newTag: 0.1.0}
