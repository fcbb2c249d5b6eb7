"""Training one model. `runs/train.py` prepares the data before this, and evaluates and exports after it.

`fit.fit` takes a `job.Job` (the data, the settings and the folders) through these steps:

1. Fit statistics. `statistics` screens the source and chooses the architecture. `out_of_fold` has the `counter`
   count all rows, and writes each training row's features. `memory` first checks that it all fits.
2. Build the trainer. `plan` sizes the batches and rounds, and `strategies` chooses the devices. A `trainer` holds the
   transfer method and its towers, each a `learner` with its `optimizers`. `warm_start` copies in an earlier model.
3. Train in rounds. `inputs` reads the batches from the prepared records.
   The `controller` runs a round, which is k times the `step`, and then the `actions` that validate, stop early, log
   and save. `levels` measures the bias in the logits, for the calibration.
"""
