import sys

from fastsvdd.cli import main

sys.exit(main())
