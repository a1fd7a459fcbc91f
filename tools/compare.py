"""`ciou compare`, for people used to the hosts' scripts: python tools/compare.py --help"""

import sys

from ciou_plugin.cli import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
