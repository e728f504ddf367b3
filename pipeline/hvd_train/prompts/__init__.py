"""The prompts stage: conversations as token ids, split three ways."""
