import sys

from ffn_surgery.cli import main

sys.exit(main())
