apiVersion: v2
name: omnifleet
description: Serves multi-stage model pipelines, with a Deployment for each stage or shared pool.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0" # For the preStop sleep.
