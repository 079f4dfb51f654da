"""What every solver shares: results, loops, derivatives, input checks and batching."""
