groups:
  - name: gpuguard
    rules:
      - alert: GpuguardUnhealthy
        expr: gpuguard_healthy == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "gpuguard is not sound on {{ $labels.instance }}. Run gpuguard doctor there."
      - alert: GpuguardStrays
        expr: gpuguard_strays > 0 and on (instance) gpuguard_protected == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A process on {{ $labels.instance }} has a GPU that its job does not hold. Run gpuguard strays there."
      - alert: GpuguardJobsWithoutRecord
        expr: gpuguard_jobs_without_record > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Some users cannot log in to their jobs on {{ $labels.instance }}. Run gpuguard doctor there."
      - alert: GpuguardMetricsStale
        expr: time() - node_textfile_mtime_seconds{file=~".*gpuguard.prom"} > 600
        labels: {severity: warning}
        annotations:
          summary: "gpuguard-metrics.timer has stopped on {{ $labels.instance }}."
