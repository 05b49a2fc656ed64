import sys

from fltest.cli import main

sys.exit(main())
