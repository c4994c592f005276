"""What a training loop needs beyond a plain save: background saves, preemption and export."""
