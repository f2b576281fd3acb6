# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: the last dispatcher goes away
    interval: 1m
    input_series:
      - {series: 'dagdispatch_server_up', values: 1x5 stale}
    alert_rule_test:
      - {eval_time: 7m, alertname: DagdispatchMetricsMissing, exp_alerts: []}
      - eval_time: 9m
        alertname: DagdispatchMetricsMissing
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No dispatcher is being scraped."}

  - name: one dispatcher that reaches Redis is enough
    interval: 1m
    input_series:
      - {series: 'dagdispatch_server_up{instance="a"}', values: 0x10}
      - {series: 'dagdispatch_server_up{instance="b"}', values: 1x4 0x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: DagdispatchRedisUnreachable, exp_alerts: []}
      - eval_time: 7m
        alertname: DagdispatchRedisUnreachable
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No dispatcher can reach Redis."}

  - name: a change of leader is quiet, and another fleet's leader does not count
    interval: 1m
    input_series:
      - {series: 'dagdispatch_leader_present{job="a"}', values: 1 0 1 1 0x5}
      - {series: 'dagdispatch_leader_present{job="b"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 1m, alertname: DagdispatchNoLeader, exp_alerts: []}
      - eval_time: 6m
        alertname: DagdispatchNoLeader
        exp_alerts:
          - exp_labels: {severity: critical, job: a}
            exp_annotations: {summary: "No dispatcher leads, so nothing new starts."}

  - name: a pool may be idle at zero, and has time to start
    interval: 1m
    input_series:
      - {series: 'dagdispatch_queue_backlog{queue="gpu"}', values: 3x20}
      - {series: 'dagdispatch_queue_slots{queue="gpu"}', values: 0x14 4x5}
      - {series: 'dagdispatch_queue_backlog{queue="idle"}', values: 0x20}
      - {series: 'dagdispatch_queue_slots{queue="idle"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: DagdispatchQueueUnserved, exp_alerts: []}
      - eval_time: 11m
        alertname: DagdispatchQueueUnserved
        exp_alerts:
          - exp_labels: {severity: critical, queue: gpu}
            exp_annotations: {summary: "Queue gpu has ready tasks and no worker."}
      - {eval_time: 16m, alertname: DagdispatchQueueUnserved, exp_alerts: []}

  - name: backlog is measured against slots, and not summed over dispatchers
    interval: 1m
    input_series:
      - {series: 'dagdispatch_queue_startable{queue="deep"}', values: 41x40}
      - {series: 'dagdispatch_queue_slots{queue="deep"}', values: 4x40}
      - {series: 'dagdispatch_queue_startable{queue="fine",instance="a"}', values: 30x40}
      - {series: 'dagdispatch_queue_startable{queue="fine",instance="b"}', values: 30x40}
      - {series: 'dagdispatch_queue_slots{queue="fine"}', values: 4x40}
      - {series: 'dagdispatch_queue_startable{queue="unserved"}', values: 5x40}
      - {series: 'dagdispatch_queue_slots{queue="unserved"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 29m, alertname: DagdispatchBacklogHigh, exp_alerts: []}
      - eval_time: 31m
        alertname: DagdispatchBacklogHigh
        exp_alerts:
          - exp_labels: {severity: warning, queue: deep}
            exp_annotations: {summary: "Queue deep has over ten ready tasks a slot."}

  - name: only a limit that stays full is reported
    interval: 1m
    input_series:
      - {series: 'dagdispatch_limit{kind="cap",name="deploy"}', values: 1x70}
      - {series: 'dagdispatch_limit_used{kind="cap",name="deploy"}', values: 1x70}
      - {series: 'dagdispatch_limit{kind="cap",name="build"}', values: 8x70}
      - {series: 'dagdispatch_limit_used{kind="cap",name="build"}', values: 8x30 7 8x38}
    alert_rule_test:
      - {eval_time: 59m, alertname: DagdispatchLimitFull, exp_alerts: []}
      - eval_time: 65m
        alertname: DagdispatchLimitFull
        exp_alerts:
          - exp_labels: {severity: info, kind: cap, name: deploy}
            exp_annotations: {summary: "The cap deploy has been full for an hour."}

  - name: two lost workers are quiet, and three are not
    interval: 1m
    input_series:
      - {series: 'dagdispatch_lost_workers_total', values: 7x20 9x4 10x30}
    alert_rule_test:
      - {eval_time: 24m, alertname: DagdispatchWorkersLost, exp_alerts: []}
      - eval_time: 27m
        alertname: DagdispatchWorkersLost
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Three or more workers were lost in 15 minutes."}
      - {eval_time: 50m, alertname: DagdispatchWorkersLost, exp_alerts: []}

  - name: a failed run is reported for a while
    interval: 1m
    input_series:
      - {series: 'dagdispatch_runs_ended_total{state="failed"}', values: 2x20 3x30}
      - {series: 'dagdispatch_runs_ended_total{state="success"}', values: 0+1x50}
    alert_rule_test:
      - {eval_time: 19m, alertname: DagdispatchRunFailed, exp_alerts: []}
      - eval_time: 22m
        alertname: DagdispatchRunFailed
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "A run failed in the last 15 minutes."}
      - {eval_time: 40m, alertname: DagdispatchRunFailed, exp_alerts: []}

  - name: a tick that is overdue, or that got no run
    interval: 1m
    input_series:
      - {series: 'dagdispatch_schedule_next_tick_timestamp_seconds{schedule="stuck"}', values: 600x20 9000x100}
      - {series: 'dagdispatch_schedule_missed_ticks_total{schedule="skips"}', values: 4x30 5x90}
    alert_rule_test:
      - {eval_time: 14m, alertname: DagdispatchTickMissed, exp_alerts: []}
      - eval_time: 16m
        alertname: DagdispatchTickMissed
        exp_alerts:
          - exp_labels: {severity: warning, schedule: stuck}
            exp_annotations: {summary: "A tick of the schedule stuck got no run."}
      - eval_time: 35m
        alertname: DagdispatchTickMissed
        exp_alerts:
          - exp_labels: {severity: warning, schedule: skips}
            exp_annotations: {summary: "A tick of the schedule skips got no run."}
      - {eval_time: 100m, alertname: DagdispatchTickMissed, exp_alerts: []}

  - name: a late run is reported until it ends
    interval: 1m
    input_series:
      - {series: 'dagdispatch_runs_late', values: 0x5 1x5 0x5}
    alert_rule_test:
      - eval_time: 8m
        alertname: DagdispatchRunLate
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A run is past its deadline."}
      - {eval_time: 14m, alertname: DagdispatchRunLate, exp_alerts: []}
