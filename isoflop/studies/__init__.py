"""Studies: planning, running, statistics and reports."""
