"""Uses the template "web" through E2B's SDK, and prints what it saw."""

import json
import sys

from e2b import Sandbox, Template

patience = float(sys.argv[1])
box = Sandbox.create("web", timeout=3600, request_timeout=patience)
box.files.write("/srv/note", " from Python", request_timeout=patience)
result = box.commands.run('echo -n "$USER "; cat index.html note', user="root", timeout=patience)
seen = {
    "templates": [template.names for template in Template.list().next_items()],
    "builds": [build.status.value for build in Template.list_builds("web").next_items()],
    "memory": Template.get_info("web").default_build.memory_mb,
    "tags": [tag.tag for tag in Template.get_tags("web")],
    "output": result.stdout,
    "killed": box.kill(),
}
print(json.dumps(seen))
