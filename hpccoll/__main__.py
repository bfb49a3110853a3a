import sys

from hpccoll.cli import main

sys.exit(main())
