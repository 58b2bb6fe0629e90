"""The gRPC messages that we use, and calling with them. The build compiles the .proto files."""
