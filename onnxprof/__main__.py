import sys

from onnxprof.cli import main

sys.exit(main())
