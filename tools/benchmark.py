"""Time each feature beside what users would otherwise call, and print a Markdown table.

python tools/run.py python tools/benchmark.py [GROUP...] [--data DIR] [--plot FILE]
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # the checkout, so that nothing needs installing
    from benchmarks.main import main

    main()
