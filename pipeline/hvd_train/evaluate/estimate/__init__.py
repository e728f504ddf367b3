"""What a server would gain on known traffic, estimated without the target's weights."""
