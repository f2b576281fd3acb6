# docs/operations.md says what to do for each. Every process of a fleet reports the same figures,
# so they are joined with max; the labels job and namespace tell fleets apart.
groups:
  - name: dagdispatch
    rules:
      - alert: DagdispatchMetricsMissing
        expr: absent(dagdispatch_server_up)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No dispatcher is being scraped.}

      - alert: DagdispatchRedisUnreachable
        expr: max by (job, namespace) (dagdispatch_server_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No dispatcher can reach Redis.}

      - alert: DagdispatchNoLeader
        expr: max by (job, namespace) (dagdispatch_leader_present) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No dispatcher leads, so nothing new starts."}

      - alert: DagdispatchQueueUnserved
        expr: |
          max by (job, namespace, queue) (dagdispatch_queue_backlog) > 0
          and max by (job, namespace, queue) (dagdispatch_queue_slots) == 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Queue {{ $labels.queue }} has ready tasks and no worker."}

      - alert: DagdispatchBacklogHigh
        expr: |
          max by (job, namespace, queue) (dagdispatch_queue_startable)
          > 10 * (max by (job, namespace, queue) (dagdispatch_queue_slots) > 0)
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Queue {{ $labels.queue }} has over ten ready tasks a slot."}

      - alert: DagdispatchLimitFull
        expr: |
          max by (job, namespace, kind, name) (dagdispatch_limit_used)
          >= max by (job, namespace, kind, name) (dagdispatch_limit)
        for: 1h
        labels: {severity: info}
        annotations: {summary: "The {{ $labels.kind }} {{ $labels.name }} has been full for an hour."}

      - alert: DagdispatchWorkersLost
        expr: max by (job, namespace) (increase(dagdispatch_lost_workers_total[15m])) > 2.5
        labels: {severity: warning}
        annotations: {summary: Three or more workers were lost in 15 minutes.}

      - alert: DagdispatchRunFailed
        expr: |
          max by (job, namespace) (increase(dagdispatch_runs_ended_total{state="failed"}[15m])) > 0
        labels: {severity: info}
        annotations: {summary: A run failed in the last 15 minutes.}

      - alert: DagdispatchTickMissed
        expr: |
          time() - max by (job, namespace, schedule) (dagdispatch_schedule_next_tick_timestamp_seconds) > 300
          or max by (job, namespace, schedule) (increase(dagdispatch_schedule_missed_ticks_total[1h])) > 0
        labels: {severity: warning}
        annotations: {summary: "A tick of the schedule {{ $labels.schedule }} got no run."}

      - alert: DagdispatchRunLate
        expr: max by (job, namespace) (dagdispatch_runs_late) > 0
        labels: {severity: warning}
        annotations: {summary: A run is past its deadline.}
