load("//:pytest.bzl", "pytest_test")

filegroup(
    name = "cctl_tf",
    srcs = glob([
        "cctl_tf/**/*.py",
        "cctl_tf/**/*.html",
        "gin/*.gin",
    ]),
)

filegroup(
    name = "test_support",
    srcs = glob(
        [
            "data/*",
            "docs/*.md",
            "tests/**",
        ],
        exclude = [
            "**/__pycache__/**",
            "tests/test_*.py",
        ],
    ) + [
        "README.md",
        "pyproject.toml",
    ],
)

# A test file that is not listed here is medium.
SIZES = {
    "tests/test_distribution.py": "large",
    "tests/test_evaluation.py": "small",
    "tests/test_events.py": "large",
    "tests/test_layers.py": "small",
    "tests/test_partitions.py": "large",
    "tests/test_recent.py": "small",
    "tests/test_settings.py": "small",
    "tests/test_slopes.py": "small",
    "tests/test_tastes.py": "small",
    "tests/test_transfer.py": "large",
    "tests/test_updates.py": "large",
}

# These check what is learnt from simulated logs, which no version of a library changes.
STATISTICAL = ["choice", "content", "deciding", "encodings", "events", "evidence", "gate", "labels", "launch", "leaks", "nightly", "report", "scores", "screening", "signals", "transfer"]

# These take long, in code of our own that the demo and the other tests also run. CI runs them on one set of libraries.
LONG = ["accelerators", "distribution", "docs", "extending", "folders", "formats", "notebook", "partitions", "preparation", "python", "ray", "reading", "resume", "retraining", "run", "side_by_side", "streaming", "trackers", "updates", "warehouses"]

[
    pytest_test(
        name = path[len("tests/"):-len(".py")],
        size = SIZES.get(path, "medium"),
        src = path,
        data = [
            ":cctl_tf",
            ":test_support",
        ],
        tags = [
            tag
            for tag, names in {"long": LONG, "statistical": STATISTICAL}.items()
            if path[len("tests/test_"):-len(".py")] in names
        ],
    )
    for path in glob(["tests/test_*.py"])
]
