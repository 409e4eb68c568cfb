"""The control plane's gRPC interface."""
