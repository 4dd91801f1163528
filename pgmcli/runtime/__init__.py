"""Deadlines, budgets, threads, worker processes, checkpoints and CPU quotas."""
