"""From settings to the checked, finished callables and data of a job."""
