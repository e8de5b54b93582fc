# For promtool test rules. An auditing node with a stray is quiet, and an enforcing one is not.
rule_files: [../packaging/gpuguard-alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'gpuguard_strays{instance="auditing"}', values: 1x20}
      - {series: 'gpuguard_protected{instance="auditing"}', values: 0x20}
      - {series: 'gpuguard_healthy{instance="auditing"}', values: 1x20}
      - {series: 'gpuguard_strays{instance="enforcing"}', values: 1x20}
      - {series: 'gpuguard_protected{instance="enforcing"}', values: 1x20}
      - {series: 'gpuguard_healthy{instance="broken"}', values: 0x20}
      - {series: 'gpuguard_jobs_without_record{instance="broken"}', values: 2x20}
      - {series: 'node_textfile_mtime_seconds{instance="stopped", file="/x/gpuguard.prom"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="GpuguardStrays", instance="enforcing"}', value: 1}
          - {labels: '{alertname="GpuguardUnhealthy", instance="broken"}', value: 1}
          - {labels: '{alertname="GpuguardJobsWithoutRecord", instance="broken"}', value: 1}
          - {labels: '{alertname="GpuguardMetricsStale", instance="stopped"}', value: 1}
