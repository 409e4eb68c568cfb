# Stable Diffusion in three stages, so that the denoiser, which does most of the work, scales on its own.
name: image
stages:
  - name: encode
    engine: diffusers
    task: text_encoder
    model: stable-diffusion-v1-5/stable-diffusion-v1-5
  - name: denoise
    engine: diffusers
    task: denoiser
    model: stable-diffusion-v1-5/stable-diffusion-v1-5
    default_sampling_params: {num_inference_steps: 25}
  - name: decode
    engine: diffusers
    task: vae
    model: stable-diffusion-v1-5/stable-diffusion-v1-5
    final_output_type: image
