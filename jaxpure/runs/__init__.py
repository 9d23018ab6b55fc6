"""What every long job shares: its folder, chunks, resuming, devices and hosts, progress and full memory."""
