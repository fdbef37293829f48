import sys

from shardq8.cli import main

sys.exit(main())
