# A language model turns a few words into a fuller prompt, and Stable Diffusion paints that.
name: illustrate
stages:
  - name: rewrite
    engine: transformers
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    engine_args:
      instruction: "Describe a painting of this in one sentence, with its colours and its light: {}"
    final_output_type: text
    default_sampling_params: {max_tokens: 60, temperature: 0}
  - name: paint
    engine: diffusers
    model: stable-diffusion-v1-5/stable-diffusion-v1-5
    final_output_type: image
    default_sampling_params: {num_inference_steps: 25}
