"""What a training loop needs beyond a plain save: background saves and export."""
