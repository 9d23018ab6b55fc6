"""Study settings, the cost plan and the resumable run folder."""
