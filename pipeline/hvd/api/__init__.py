"""The Decoder, the loop under `model.generate`, and the `hvd` command."""
