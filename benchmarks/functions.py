"""Times one script of trivial functions under `tuneyard.Tuner` and under Ray's.

python benchmarks/functions.py [tuneyard] [ray] [tuneyard-reusing] [ray-reusing]
"""

import sys

from searches import PEERS, timed, versions

print(versions("ray"))
for trials, reports in [(200, 1), (20, 500)]:
    for tuner in sys.argv[1:] or ["tuneyard", "ray", "tuneyard-reusing", "ray-reusing"]:
        seconds = timed(PEERS / "functions.py", tuner, trials, reports).seconds
        print(f"{trials} trials of {reports} reports: {tuner:16} {seconds:6.1f} s", flush=True)
