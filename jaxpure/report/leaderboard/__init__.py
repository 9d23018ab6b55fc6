"""The entries that evaluations under the standard protocol write, and the leaderboard that is drawn from them."""
