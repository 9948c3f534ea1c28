apiVersion: v2
name: hyperpod-graceful
description: Ends SageMaker HyperPod PyTorch jobs cleanly, truthfully and with their work saved
type: application
# `make manifests` copies both from pyproject.toml.
version: 0.3.0
appVersion: 0.3.0
# Native sidecars. The -0 admits versions such as 1.31.2-eks-7f9249a.
kubeVersion: ">=1.29.0-0"
