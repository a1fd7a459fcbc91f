"""`ciou train`, for people used to the hosts' scripts: python tools/train.py --help"""

import sys

from ciou_plugin.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
