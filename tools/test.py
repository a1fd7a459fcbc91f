"""`ciou test`, for people used to the hosts' scripts: python tools/test.py --help"""

import sys

from ciou_plugin.cli import main

if __name__ == "__main__":
    main(["test", *sys.argv[1:]])
