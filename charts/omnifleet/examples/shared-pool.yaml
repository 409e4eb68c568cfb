# Two pipelines that share the replicas of `llm`, with no model. It needs only the slim image, and no GPU.
pipelines:
  chat:
    aliases: [gpt-4o-mini]
    stages:
      - {name: think, engine: synthetic, pool: llm, num_replicas: 2}
  voice:
    stages:
      - {name: think, engine: synthetic, pool: llm}
      - {name: speak, engine: synthetic}

stages:
  llm:
    resources:
      requests: {cpu: 200m, memory: 512Mi}
  voice/speak:
    resources:
      requests: {cpu: 100m, memory: 256Mi}
