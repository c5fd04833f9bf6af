"""A workspace that sleeps between runs. Run it twice: python sleeping_workspace.py KEY"""

import sys

from hopd.client import Hopd

with Hopd() as hopd:
    found = hopd.boxes.ensure(sys.argv[1], size="small", delete_after=24 * 3600)
    if found.notice:
        print(found.notice)  # An agent would put this in its model's next message.
    runs = found.box.exec("date >> runs.log; wc -l < runs.log").output.strip()
    print(f"{found.outcome}: run {runs}")
    found.box.suspend()
