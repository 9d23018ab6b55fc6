"""What all long jobs share: run folders, chunks, resuming, progress, and the translation of older formats."""
