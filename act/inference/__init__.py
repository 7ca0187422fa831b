"""Text generation: in this process, on a vLLM server, or from a hosted endpoint."""
