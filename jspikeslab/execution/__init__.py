"""The host side of the inference loop: devices, batching, retries and progress."""
