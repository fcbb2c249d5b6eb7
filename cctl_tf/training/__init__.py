"""Training one model. `runs/train.py` prepares the data before this, and evaluates and exports after it.

`fit.fit` takes a `job.Job` (the data, the settings and the folders) through these steps:

1. Fit statistics. `statistics` screens the source, chooses the architecture, and writes each training row's
   out-of-fold features. `memory` first checks that it all fits.
2. Build the trainer. `plan` sizes the batches and rounds, and `strategies` chooses the devices. A `trainer` holds the
   transfer method and its towers, each a `learner` with its `optimizers`. `warm_start` copies in an earlier model.
3. Train in rounds. `feed` gives the batches, which `inputs` reads from prepared records or from a stream's `windows`.
   The `controller` runs a round, which is k times the `step`, and then the `actions` that validate, stop early, log
   and save. `levels` measures the bias in the logits, for the calibration.
"""
