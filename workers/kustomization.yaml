# The pools' settings as ConfigMaps, for deploy/kubernetes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - {name: pool-default, envs: [default.env]}
  - {name: pool-reports, envs: [reports.env]}
