"""Tests against real vLLM on the CPU: `make test-vllm`."""
