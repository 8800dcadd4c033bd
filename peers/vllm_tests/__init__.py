"""Our outputs in vLLM, which has an environment of its own: run `make conformance-vllm`."""
