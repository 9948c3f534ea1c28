# The Grafana dashboard. templates/dashboard.yaml turns it into JSON.
uid: hyperpod-graceful
title: HyperPod Graceful
tags: [hyperpod, training]
schemaVersion: 39
time: {from: now-7d, to: now}
refresh: 5m
templating:
  list:
    - {name: datasource, label: Prometheus, type: datasource, query: prometheus}
    - name: namespace
      label: Namespace
      type: query
      datasource: &prometheus {type: prometheus, uid: "${datasource}"}
      query: label_values(hyperpod_graceful_gpu_seconds_total, namespace)
      refresh: 2  # when the time range changes
      multi: true
      includeAll: true
      allValue: .*
      current: {text: All, value: $__all}
panels:
  - {id: 1, type: row, title: "What did we save?", gridPos: {x: 0, y: 0, w: 24, h: 1}}
  - id: 2
    type: stat
    title: Training time kept
    description: Training since the checkpoint before, which each preemption's save kept. It is not multiplied by GPUs.
    gridPos: {x: 0, y: 1, w: 6, h: 7}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: s, color: {mode: fixed, fixedColor: green}}}
    targets:
      - refId: A
        instant: true
        expr: sum(increase(hyperpod_graceful_kept_seconds_total{namespace=~"$namespace"}[$__range]))
  - id: 3
    type: stat
    title: Preemptions
    description: One counts as saved only if we saw every rank finish the checkpoint.
    gridPos: {x: 6, y: 1, w: 6, h: 7}
    datasource: *prometheus
    fieldConfig: {defaults: &counts {decimals: 0, min: 0, color: {mode: palette-classic}}}
    targets:
      - refId: A
        instant: true
        legendFormat: saved
        expr: sum(increase(hyperpod_graceful_preemptions_total{namespace=~"$namespace", checkpoint="true"}[$__range]))
      - refId: B
        instant: true
        legendFormat: no checkpoint seen
        expr: sum(increase(hyperpod_graceful_preemptions_total{namespace=~"$namespace", checkpoint="false"}[$__range]))
  - id: 4
    type: bargauge
    title: Training time kept, by namespace
    gridPos: {x: 12, y: 1, w: 12, h: 7}
    datasource: *prometheus
    options: &bars {orientation: horizontal, displayMode: basic}
    fieldConfig: {defaults: {unit: s, min: 0, color: {mode: fixed, fixedColor: green}}}
    targets:
      - refId: A
        instant: true
        legendFormat: "{{namespace}}"
        expr: sort_desc(sum by (namespace) (increase(hyperpod_graceful_kept_seconds_total{namespace=~"$namespace"}[$__range])))

  - {id: 17, type: row, title: "What did we lose, and what did saving cost?", gridPos: {x: 0, y: 8, w: 24, h: 1}}
  - id: 18
    type: stat
    title: GPU-hours lost, and spent saving
    description: >-
      Lost is the work between an attempt's last whole checkpoint and its end. Where it is much more than the time
      spent saving, `checkpoint-every` pays. Both cover only jobs whose checkpoints we see.
    gridPos: {x: 0, y: 9, w: 8, h: 7}
    datasource: *prometheus
    fieldConfig: {defaults: &hours {decimals: 1, min: 0, color: {mode: palette-classic}}}
    targets:
      - refId: A
        instant: true
        legendFormat: lost
        expr: sum(increase(hyperpod_graceful_lost_gpu_seconds_total{namespace=~"$namespace"}[$__range])) / 3600
      - refId: B
        instant: true
        legendFormat: spent saving
        expr: sum(increase(hyperpod_graceful_saving_gpu_seconds_total{namespace=~"$namespace"}[$__range])) / 3600
  - id: 19
    type: bargauge
    title: GPU-hours lost, by namespace
    gridPos: {x: 8, y: 9, w: 8, h: 7}
    datasource: *prometheus
    options: *bars
    fieldConfig: {defaults: *hours}
    targets:
      - refId: A
        instant: true
        legendFormat: "{{namespace}}"
        expr: sort_desc(sum by (namespace) (increase(hyperpod_graceful_lost_gpu_seconds_total{namespace=~"$namespace"}[$__range])) / 3600)
  - id: 20
    type: bargauge
    title: GPU-hours spent saving, by namespace
    gridPos: {x: 16, y: 9, w: 8, h: 7}
    datasource: *prometheus
    options: *bars
    fieldConfig: {defaults: *hours}
    targets:
      - refId: A
        instant: true
        legendFormat: "{{namespace}}"
        expr: sort_desc(sum by (namespace) (increase(hyperpod_graceful_saving_gpu_seconds_total{namespace=~"$namespace"}[$__range])) / 3600)

  - {id: 5, type: row, title: "Which jobs are unprotected?", gridPos: {x: 0, y: 16, w: 24, h: 1}}
  - id: 6
    type: timeseries
    title: Running jobs that a preemption would set back
    description: "`hyperpod-graceful status -A` names the jobs, and `status JOB` says why."
    gridPos: {x: 0, y: 17, w: 12, h: 7}
    datasource: *prometheus
    fieldConfig: {defaults: *counts}
    targets:
      - refId: A
        legendFormat: "{{namespace}}"
        expr: sum by (namespace) (hyperpod_graceful_unprotected_jobs{namespace=~"$namespace"})
  - id: 7
    type: bargauge
    title: Preemptions with no checkpoint, by namespace
    gridPos: {x: 12, y: 17, w: 12, h: 7}
    datasource: *prometheus
    options: *bars
    fieldConfig: {defaults: *counts}
    targets:
      - refId: A
        instant: true
        legendFormat: "{{namespace}}"
        expr: sort_desc(sum by (namespace) (increase(hyperpod_graceful_preemptions_total{namespace=~"$namespace", checkpoint="false"}[$__range])))

  - {id: 8, type: row, title: "Where do GPUs sit idle?", gridPos: {x: 0, y: 24, w: 24, h: 1}}
  - id: 9
    type: timeseries
    title: GPUs by phase
    description: Held means that the job has finished and its pods are still there.
    gridPos: {x: 0, y: 25, w: 12, h: 7}
    datasource: *prometheus
    interval: 5m  # the counter grows in steps, each time that a job's report is written
    fieldConfig: {defaults: {min: 0, custom: {fillOpacity: 68, stacking: {mode: normal}}}}
    targets:
      - refId: A
        legendFormat: "{{phase}}"
        expr: sum by (phase) (rate(hyperpod_graceful_gpu_seconds_total{namespace=~"$namespace"}[$__rate_interval]))
  - id: 10
    type: bargauge
    title: GPU-hours not spent training
    gridPos: {x: 12, y: 25, w: 8, h: 7}
    datasource: *prometheus
    options: *bars
    fieldConfig: {defaults: {decimals: 1, min: 0, color: {mode: fixed, fixedColor: orange}}}
    targets:
      - refId: A
        instant: true
        legendFormat: "{{namespace}}: {{phase}}"
        expr: sort_desc(topk(10, sum by (namespace, phase) (increase(hyperpod_graceful_gpu_seconds_total{namespace=~"$namespace", phase!="training"}[$__range])) / 3600))
  - id: 11
    type: stat
    title: Jobs released
    description: Deleted under `release-after`, to give their GPUs back.
    gridPos: {x: 20, y: 25, w: 4, h: 7}
    datasource: *prometheus
    fieldConfig: {defaults: *counts}
    targets:
      - refId: A
        instant: true
        expr: sum(increase(hyperpod_graceful_released_jobs_total{namespace=~"$namespace"}[$__range]))

  - {id: 12, type: row, title: "Is the operator well? (all namespaces)", gridPos: {x: 0, y: 32, w: 24, h: 1}}
  - id: 13
    type: stat
    title: Replicas scraped
    gridPos: {x: 0, y: 33, w: 4, h: 7}
    datasource: *prometheus
    fieldConfig:
      defaults:
        noValue: "0"
        thresholds: {mode: absolute, steps: [{color: red, value: null}, {color: green, value: 1}]}
    targets:
      - {refId: A, instant: true, expr: count(hyperpod_graceful_injections_total)}
  - id: 14
    type: stat
    title: Certificate time left
    gridPos: {x: 4, y: 33, w: 4, h: 7}
    datasource: *prometheus
    fieldConfig:
      defaults:
        unit: s
        thresholds: {mode: absolute, steps: [{color: red, value: null}, {color: green, value: 604800}]}
    targets:
      - {refId: A, instant: true, expr: min(hyperpod_graceful_certificate_expiry_timestamp_seconds) - time()}
  - id: 15
    type: bargauge
    title: Pods
    gridPos: {x: 8, y: 33, w: 8, h: 7}
    datasource: *prometheus
    options: *bars
    fieldConfig: {defaults: *counts}
    targets:
      - refId: A
        instant: true
        legendFormat: injected
        expr: sum(increase(hyperpod_graceful_injections_total[$__range]))
      - refId: B
        instant: true
        legendFormat: missed
        expr: sum(increase(hyperpod_graceful_missed_pods_total[$__range]))
      - refId: C
        instant: true
        legendFormat: "skipped: {{reason}}"
        expr: sum by (reason) (increase(hyperpod_graceful_skips_total[$__range]))
  - id: 16
    type: timeseries
    title: Time to admit a pod, 99th percentile
    gridPos: {x: 16, y: 33, w: 8, h: 7}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: s, min: 0, custom: {showPoints: always}}}
    targets:
      - refId: A
        legendFormat: p99
        expr: histogram_quantile(0.99, sum by (le) (rate(hyperpod_graceful_admission_seconds_bucket[$__rate_interval])))
