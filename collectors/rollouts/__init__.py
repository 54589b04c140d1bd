"""Collects batches: the loop that alternates a policy and some envs, and the state that goes from batch to batch.

Start at `state.py`, which has that state and the order for one batch, and then read `loop.py`. `producer.py` holds the
state between batches.

The public `Rollout` is a thin face over a `BatchProducer`. `Rollouts`, in the plural, is the interface of whatever
carries out the producer's jobs: `LocalRollouts` here, or `WorkerRollouts` in `distributed/`.
"""
