# Prometheus rules for one log. Each process reports the whole log's figures, hence `max`.
# With several logs, give each its own job name that starts with "workflow".
groups:
  - name: workflow
    rules:
      - alert: WorkflowLogRewound
        expr: max by (job) (workflow_log_rewound) == 1
        labels: {severity: page}
        annotations:
          summary: "The log may have lost commits, so no side effect starts. Run: workflow recover"
      - alert: WorkflowDatabaseAway
        expr: min by (job) (workflow_database_up) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "The log cannot be read or written. Leave the workers running: they hold results."
      - alert: WorkflowNotReporting
        expr: max by (job) (up{job=~"workflow.*"}) == 0 or absent(up{job=~"workflow.*"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No worker or page answers, so the other alerts cannot fire.
      - alert: WorkflowNoWorker
        expr: >-
          max by (job) (workflow_live_workers) == 0
          and max by (job) (workflow_queue_depth + workflow_abandoned_tasks) > 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Tasks are ready, and no worker is running.
      - alert: WorkflowOutcomeUnknown
        # A reconciler needs the tool's timeout and settle, 70 s by default, to settle a new one.
        expr: max by (job) (workflow_unknown_operations) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Nobody knows whether a side effect happened. Run: workflow list --unknown"
      - alert: WorkflowTasksBlocked
        expr: max by (job, reason) (workflow_blocked_tasks{reason!="outcome_unknown"}) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "Tasks need a person. Run: workflow list --code {{ $labels.reason }}"
      - alert: WorkflowQueueSlow
        expr: max by (job) (workflow_oldest_waiting_seconds) > 900
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: A task has been ready for over 15 minutes.
      - alert: WorkflowTasksFailing
        expr: max by (job) (delta(workflow_tasks{status="failed"}[15m])) > 10
        labels: {severity: ticket}
        annotations:
          summary: "Over 10 tasks failed in 15 minutes. Run: workflow list --status failed"
      - alert: WorkflowToolFailing
        expr: >-
          sum by (job, tool) (rate(workflow_tool_attempts_total{outcome=~"timeout|exception"}[10m]))
          / sum by (job, tool) (rate(workflow_tool_attempts_total[10m])) > 0.5
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: Most attempts of {{ $labels.tool }} time out or raise.
