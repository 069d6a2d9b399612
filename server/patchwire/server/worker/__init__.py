"""A worker process, which runs one job at a time. It imports no gRPC."""
