"""The paper's experiments: settings, trees of chains, gains and summaries."""
