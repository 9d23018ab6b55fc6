"""What every long job shares: its folder, chunks, resuming, progress, and the translation of older formats."""
