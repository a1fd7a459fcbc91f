"""The operations in plain torch, for any device, for tracing and for higher derivatives."""
