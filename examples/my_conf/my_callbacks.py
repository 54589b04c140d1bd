class MeanEffort:
    """Adds a column to metrics.csv."""

    def after_update(self, progress, metrics):
        metrics["effort"] = progress.batch["action"].abs().mean().item()
