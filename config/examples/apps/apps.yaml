# Both apps at two learning rates, each trained twice: fltest diff config/examples/apps/apps.yaml
name: apps
run_config:
  lr: [0.02, 0.1]
runs:
  - {app: flower_app, num_clients: 3}
  - app: nvflare_job
testing:
  determinism: {enabled: true}
