"""Build Lua file by file through a series of edits, locally and shipped, beside make's clean build.

apt-get source --download-only lua5.4
python -m tests.c_project lua5.4_*.orig.tar.gz
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing, redirect_stdout
from pathlib import Path

from dagdispatch import Client
from tests.support.islands import Islands
from tests.support.projects import Project

GRAPH = """
name: lua
params: {level: -O0}
tasks:
  sources: {call: 'glob:glob', args: ['*.c'], outputs: []}
  compile:
    dependsOn: sources
    forEach: sources
    run: gcc -std=gnu99 $DAGDISPATCH_PARAM_LEVEL -DLUA_USE_LINUX -c $DAGDISPATCH_ITEM -o $DAGDISPATCH_ITEM.o
    cache: {inputs: ['${{ item }}', '*.h'], outputs: ['${{ item }}.o']}
  link:
    dependsOn: compile
    run: gcc -o lua $(ls *.c | grep -v luac.c | LC_ALL=C sort | sed s/$/.o/) -lm -ldl
    cache: {inputs: [], outputs: [lua]}
"""
MAKEFILE = """
lua: $(addsuffix .o,$(sort $(filter-out luac.c,$(wildcard *.c)))) | luac.c.o
\tgcc -o $@ $^ -lm -ldl
%.c.o: %.c $(wildcard *.h)
\tgcc -std=gnu99 $(LEVEL) -DLUA_USE_LINUX -c $< -o $@
"""
EDITS = [
    ("nothing built yet", "true"),
    ("nothing changed", "true"),
    ("a comment", "echo '/* Ours. */' >> lapi.c"),
    ("a source, keeping its time", "cp -p lua.c ../t; sed -i s/usage:/USAGE:/ lua.c; touch -r ../t lua.c"),
    ("a header", "sed -i 's/LUA_IDSIZE\t60/LUA_IDSIZE\t80/' luaconf.h"),
    ("the header as it was", "sed -i 's/LUA_IDSIZE\t80/LUA_IDSIZE\t60/' luaconf.h"),
    ("a new source", "echo 'int ours = 1;' > aaa.c"),
    ("it is renamed", "mv aaa.c zzz.c"),
    ("it is deleted", "rm zzz.c"),
    ("outputs deleted and spoilt", "rm -f l[a-m]*.o lua; ! test -e lvm.c.o || echo > lvm.c.o"),
]  # fmt: skip


def main(archive, scratch):
    shutil.unpack_archive(archive, scratch / "sent")
    (sources,) = scratch.glob("sent/*/src")
    os.environ["DAGDISPATCH_HOME"] = str(scratch / "home")
    (scratch / "fleet").mkdir()
    fleet, wrong = Islands(scratch / "fleet"), 0
    with closing(fleet), Client() as client:
        fleet.dispatcher()
        fleet.island(1), fleet.island(1, mounts=False)
        projects = [
            Project(client, scratch / "local", ships=False),
            Project(fleet.client, scratch / "shipped", ships=True),
        ]
        for project in projects:
            shutil.copytree(sources, project.folder)
            project.write(GRAPH, Makefile=MAKEFILE)
        for name, edit in EDITS:
            for project in projects:
                subprocess.run(edit, shell=True, cwd=project.folder, check=True)
            clean = shutil.copytree(projects[1].folder, scratch / name)
            subprocess.run(["make", "-sj2", "LEVEL=-O0"], cwd=clean, check=True)
            expected = {p.name: p.read_bytes() for p in (*clean.glob("*.o"), clean / "lua")}
            for project in projects:
                ran, made = len(project.build()) - 1, project.made()
                bad = [
                    name for name, data in expected.items() if (made / name).read_bytes() != data
                ]
                wrong += len(bad)
                told = f"{name}, {project.folder.name}: {ran} ran; {len(bad)} of {len(expected)} differ"
                print(told, file=sys.stderr)
    return bool(wrong)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        sys.exit(main(sys.argv[1], Path(folder)))
