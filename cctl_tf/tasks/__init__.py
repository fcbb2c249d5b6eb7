"""Running the steps of preparing and counting as tasks, one for each partition of the logs.

    pools      where tasks run: in this process's threads, or on a cluster
    ray_pool   the pool of a Ray cluster
    work       the shared folder in which tasks leave their results, and from which a driver resumes
    stash      Python values as files whose arrays are memory-mapped

The *driver* is the process that the user starts. A task may run twice, so it never changes its arguments, and it
writes only whole new files.
"""
