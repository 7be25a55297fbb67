"""`kubeplug validate`, for a config whose drivers may have their code on the nodes: absent code is only a warning."""

import json
import re
import subprocess
import sys

ABSENT = re.compile(r"cannot load the driver .*: (there is no file|No module named|no driver of that name) ")

command = sys.executable, "-m", "kubeplug", "validate", "--output=json"
result = subprocess.run(command, stdout=subprocess.PIPE, check=False)
if not result.stdout:
    sys.exit(result.returncode)
(report,) = json.loads(result.stdout)["configs"]
errors = [error for error in report["errors"] if not ABSENT.match(error)]
for message in report["warnings"] + report["errors"]:
    sys.stdout.write(f"{'error' if message in errors else 'warning'}: {message}\n")
sys.exit(2 if errors else 0)
