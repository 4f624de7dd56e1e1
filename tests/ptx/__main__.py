"""`python -m ptx ARGUMENTS` is `opcli ARGUMENTS` on the runner. OPCLI_TEST_DRIVER=12040 makes its driver an old one."""

import sys
from unittest import mock

from opcli.cli import invoke
from ptx.runner import Runner
from ptx.stubs import installed

with installed(Runner()), mock.patch.multiple("opcli.bench.gpu", PROBE=4096, FLUSH=512):
    status = invoke(sys.argv[1:])
sys.exit(status)
