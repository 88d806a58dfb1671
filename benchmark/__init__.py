"""Every measurement that the manual quotes.

`python -m benchmark` measures this engine beside a bare loop and three peers. Each `measure_*` module measures one
feature alone, and is run as in `python -m benchmark.measure_audit`. `measuring` has what they share.
"""
