# The `voice` pipeline, with a container for each process. See docs/deploy.md.
name: omnifleet

x-slim: &slim
  image: omnifleet:0.2.0
  build: {context: ., target: slim}

x-process: &process
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  environment: &environment
    HOME: /tmp
    OMNI_CLUSTER_SECRET: ${OMNI_CLUSTER_SECRET:?set it to 16 or more random characters}
    OMNI_SECOND_CLUSTER_SECRET: # Passed on if it is set, while you change the secret.

x-replica: &replica
  <<: *process
  image: omnifleet-cuda:0.2.0
  build: {context: ., target: cuda}
  # gpus: all
  shm_size: 1gb
  volumes: ["models:/cache"]
  stop_grace_period: 45s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://localhost:8080/ready')"]
    interval: 10s
    start_period: 15m

services:
  coordinator:
    <<: [*slim, *process]
    command: omni-coordinator --host 0.0.0.0

  head:
    <<: [*slim, *process]
    command: omni-head serve voice --host 0.0.0.0 --worker-backend none --coordinator coordinator:50051
    environment:
      <<: *environment
      OMNI_API_KEY: # Passed on if they are set.
      OMNI_ADMIN_KEY:
      OMNI_STORE:
    ports: ["127.0.0.1:8000:8000"]
    stop_grace_period: 35s

  listen:
    <<: *replica
    command: omni-replica voice --stage listen --host 0.0.0.0 --health-port 8080 --coordinator coordinator:50051

  think:
    <<: *replica
    command: omni-replica voice --stage think --host 0.0.0.0 --health-port 8080 --coordinator coordinator:50051

  speak:
    <<: *replica
    command: omni-replica voice --stage speak --host 0.0.0.0 --health-port 8080 --coordinator coordinator:50051

volumes:
  models:
