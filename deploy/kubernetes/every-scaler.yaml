- {op: add, path: /spec/minReplicaCount, value: 0}
- {op: add, path: /spec/pollingInterval, value: 10}
- {op: add, path: /spec/cooldownPeriod, value: 300}
- op: add
  path: /spec/triggers/0/metadata/serverAddress
  value: http://prometheus.monitoring.svc:9090
# While Redis or the dispatchers are away the query is empty. That must not read as "no work".
- {op: add, path: /spec/triggers/0/metadata/ignoreNullValues, value: "false"}
