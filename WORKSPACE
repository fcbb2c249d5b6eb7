# For Bazel without Bzlmod, which is how CI runs it with no registry.
workspace(name = "cctl_tf")
