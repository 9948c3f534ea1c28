{{- if .Values.metrics.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "graceful.metadata" (list . "") | nindent 2 }}
    {{- with .Values.metrics.prometheusRule.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups:
    - name: hyperpod-graceful
      rules:
        - alert: HyperPodGracefulDown
          expr: absent(hyperpod_graceful_injections_total)
          for: 5m
          labels: {severity: warning}
          annotations: {summary: No replica is being scraped. New training pods may start as stock.}
        - alert: HyperPodGracefulMissedPods
          expr: sum(increase(hyperpod_graceful_missed_pods_total[15m])) > 0
          labels: {severity: warning}
          annotations: {summary: Pods were not injected. See their InjectionMissed Events.}
        - alert: HyperPodGracefulDrainsTimeOut
          expr: sum(increase(hyperpod_graceful_outcomes_total{outcome="timed-out"}[1h])) > 0
          labels: {severity: info}
          annotations: {summary: Workers were killed at the deadline. See the PodTimedOut Events.}
        - alert: HyperPodGracefulSlowAdmission
          expr: histogram_quantile(0.99, sum by (le) (rate(hyperpod_graceful_admission_seconds_bucket[10m]))) > {{ divf .Values.webhook.timeoutSeconds 3 }}
          for: 10m
          labels: {severity: warning}
          annotations: {summary: Admissions take over a third of the webhook's timeout.}
        - alert: HyperPodGracefulCertificateExpiring
          expr: min(hyperpod_graceful_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
          for: 15m
          labels: {severity: warning}
          annotations: {summary: The webhook's certificate has under a week left. See the operator's log.}
        - alert: HyperPodGracefulSidecarCannotStart
          expr: sum(increase(hyperpod_graceful_skips_total{reason="sidecar-cannot-start"}[15m])) > 0
          labels: {severity: warning}
          annotations: {summary: A job's pods run as stock because our sidecar could not start. See the job's Events.}
        - alert: HyperPodGracefulIdleGPUs
          expr: sum by (namespace, phase) (rate(hyperpod_graceful_gpu_seconds_total{phase=~"held|crash-looping"}[15m])) > 0
          for: 30m
          labels: {severity: warning}
          annotations: {summary: Finished or crash-looping jobs hold GPUs. See `hyperpod-graceful status` in this namespace.}
        - alert: HyperPodGracefulUnprotectedJobs
          expr: sum by (namespace) (hyperpod_graceful_unprotected_jobs) > 0
          for: 30m
          labels: {severity: info}
          annotations: {summary: A preemption would lose these jobs' work. See `hyperpod-graceful status` in this namespace.}
        - alert: HyperPodGracefulPreemptedWithoutCheckpoint
          expr: sum by (namespace) (increase(hyperpod_graceful_preemptions_total{checkpoint="false"}[1h])) > 0
          labels: {severity: info}
          annotations: {summary: A job was preempted and we saw no checkpoint. See `hyperpod-graceful status` in this namespace.}
{{- end }}
