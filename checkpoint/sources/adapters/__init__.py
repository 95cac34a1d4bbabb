"""PEFT adapters, which are merged into their base model while it is streamed. peft itself is never imported."""
