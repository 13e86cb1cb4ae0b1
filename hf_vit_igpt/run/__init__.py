"""The stages of `train()`. Each returns a new, typed value. None names a task: tasks take part through their hooks."""
