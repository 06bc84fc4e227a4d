apiVersion: v2
name: torpor
description: Self-hosted VM sandboxes for AI agents that pause, resume and sleep in milliseconds
version: 0.1.0
appVersion: 0.1.0
# The first with a pod's appArmorProfile field.
kubeVersion: ">=1.30.0-0"
