# What the templates know of each kind of job. `value` is its key under `kinds` in values.yaml, `webhook` goes
# into its webhooks' names, and `pods` selects its training pods as operator/hyperpod_graceful/kinds does.
HyperPodPyTorchJob:
  value: hyperPodPyTorchJob
  webhook: ""
  group: sagemaker.amazonaws.com
  version: v1
  plural: hyperpodpytorchjobs
  pods:
    - {key: HPJob, operator: Exists}
PyTorchJob:
  value: pyTorchJob
  webhook: pytorchjob.
  group: kubeflow.org
  version: v1
  plural: pytorchjobs
  pods:
    - {key: training.kubeflow.org/job-name, operator: Exists}
    - {key: training.kubeflow.org/operator-name, operator: In, values: [pytorchjob-controller]}
Job:
  value: job
  webhook: job.
  group: batch
  version: v1
  plural: jobs
  pods:
    - {key: batch.kubernetes.io/job-name, operator: Exists}
    - {key: jobset.sigs.k8s.io/jobset-name, operator: DoesNotExist}
JobSet:
  value: jobSet
  webhook: jobset.
  group: jobset.x-k8s.io
  version: v1alpha2
  plural: jobsets
  pods: &jobSetPods
    - {key: jobset.sigs.k8s.io/jobset-name, operator: Exists}
    - {key: batch.kubernetes.io/job-completion-index, operator: Exists}
    - {key: jobset.sigs.k8s.io/replicatedjob-name, operator: NotIn, values: [dataset-initializer, model-initializer]}
TrainJob:
  value: trainJob
  webhook: trainjob.
  group: trainer.kubeflow.org
  version: v1alpha1
  plural: trainjobs
  pods: *jobSetPods
