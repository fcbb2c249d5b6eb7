"""A test rule that runs one file under the pytest of the active Python environment, and so downloads nothing."""

_SCRIPT = """#!/bin/sh
export PYTHONPATH="$PWD" PYTHONDONTWRITEBYTECODE=1 HOME="$TEST_TMPDIR"
exec python3 -m pytest -p no:cacheprovider --basetemp="$TEST_TMPDIR/pytest" --junitxml="$XML_OUTPUT_FILE" {} "$@"
"""

def _implementation(ctx):
    script = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(script, _SCRIPT.format(ctx.file.src.short_path), is_executable = True)
    return [DefaultInfo(executable = script, runfiles = ctx.runfiles(ctx.files.src + ctx.files.data))]

pytest_test = rule(
    implementation = _implementation,
    test = True,
    attrs = {
        "src": attr.label(allow_single_file = [".py"], mandatory = True),
        "data": attr.label_list(allow_files = True),
    },
)
