# AWS's CRD is not public. This one has its names, and accepts any spec.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hyperpodpytorchjobs.sagemaker.amazonaws.com
spec:
  group: sagemaker.amazonaws.com
  scope: Namespaced
  names:
    kind: HyperPodPyTorchJob
    plural: hyperpodpytorchjobs
    singular: hyperpodpytorchjob
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
