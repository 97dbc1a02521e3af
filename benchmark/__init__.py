"""Tools around the two training scripts: sweeps, reports, timing and the planning studies."""
