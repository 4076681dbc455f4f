"""What a run yields, measured or simulated: records, summaries, sweeps and their file format."""
