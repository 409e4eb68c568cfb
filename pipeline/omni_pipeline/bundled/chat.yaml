# A chat model that is small enough for a laptop's CPU.
name: chat
stages:
  - name: think
    engine: transformers
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    final_output_type: text
    default_sampling_params: {max_tokens: 256}
