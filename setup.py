"""Packaging. The files in gin/ ship as cctl_tf/configs."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="cctl-tf",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "cctl_tf/version.py").read_text(encoding="utf-8"))[0],
    description="Cross-domain click prediction that learns which source rows help",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11,<3.14",
    packages=[*find_packages(include=["cctl_tf", "cctl_tf.*"]), "cctl_tf.configs"],
    package_dir={"cctl_tf.configs": "gin"},
    package_data={"cctl_tf": ["py.typed"], "cctl_tf.configs": ["*.gin"], "cctl_tf.report": ["*.html"]},
    install_requires=[
        "absl-py>=2.1",
        "duckdb>=2.0,<3",
        "filelock>=3.12",
        "gin-config>=0.5",
        "importlib_resources",  # tensorflow-datasets imports it without declaring it
        "jinja2>=3.1",
        "ml-dtypes!=0.7.*",  # TensorFlow imports it, and these releases take most of a second for that
        "numpy>=2,<2.6",  # TensorFlow 2.22 fails on import with a later one
        "psutil",
        "pyarrow>=19",
        "scipy>=1.13",
        "tensorboard",  # tf.summary needs it
        "tensorflow>=2.20,<2.23",
        "tensorflow-datasets>=4.9.10",
        "tensorflow-recommenders>=0.7.7; sys_platform != 'darwin'",
        # On macOS later releases ask for tensorflow-macos, which ends at 2.16.
        "tensorflow-recommenders==0.7.2; sys_platform == 'darwin'",
        "tensorflow-serving-api>=2.20",
        "tf-keras>=2.20,<2.23",
        "threadpoolctl>=3.5",
        "tqdm",
        "typeguard>=4",
    ],
    extras_require={
        "gpu": ["tensorflow[and-cuda]"],
        "tpu": ["tensorflow==2.20.*", "cloud-tpu-client"],  # docs/scaling.md has the step that follows
        "ray": ["ray>=2.61"],
        "tune": ["optuna>=4"],
        "test": ["hypothesis", "optuna>=4", "pandas", "polars", "pytest", "pytest-xdist", "ray>=2.61", "scikit-learn"],
        "lint": ["import-linter", "mypy", "ruff"],
        "benchmarks": ["implicit", "keras>=3", "lightgbm", "pandas", "scikit-learn", "torch", "torch-rechub>=0.9"],
    },
    entry_points={"console_scripts": ["cctl-tf=cctl_tf.cli.main:run"]},
)
