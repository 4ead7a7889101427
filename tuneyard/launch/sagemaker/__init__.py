"""A search as a SageMaker training job.

`launcher` runs on the user's machine. `bootstrap` and then `host` run on each of the job's.
"""
