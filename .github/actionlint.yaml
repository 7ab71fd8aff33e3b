self-hosted-runner:
  labels: [sm70, sm120]
