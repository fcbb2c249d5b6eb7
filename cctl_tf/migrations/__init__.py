"""From what earlier releases stored to today's formats, on plain values. Files themselves are never rewritten.

    prepared_data   manifest.json
    runs            run.json and metrics.json
    checkpoints     progress.json, and the architecture and the arrays' names of format 1
    exports         an export's description

A field that was only added has a default in its dataclass, and needs nothing here.
"""
