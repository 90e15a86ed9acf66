"""A scratch process sees its own changes to files, and the user's files stay as they were."""

import subprocess
import sys
import textwrap

WORK = """
import glob, gzip, io, os, pathlib, shutil, sqlite3, tarfile, tempfile
import numpy, pytest, torch

torch.save(torch.ones(2), "best.pt")
assert torch.load("best.pt").tolist() == torch.load("best.pt", mmap=True).tolist() == [1, 1]
if hasattr(torch.jit, "save"):
    torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)), "link.pt")
    assert torch.jit.load("kept/old.txt").weight.shape == (1, 1)
else:
    torch.save(5, "link.pt")
    assert torch.load("kept/old.txt") == 5

os.symlink(os.path.abspath("best.pt"), "absolute.pt")
os.symlink("../best.pt", "kept/relative.pt")
os.remove("link.pt")
os.symlink("absolute.pt", "link.pt")
for step, link in enumerate(["absolute.pt", "kept/relative.pt", "link.pt"]):
    torch.save(step, "best.pt")
    assert torch.load(link) == step
    torch.save(-1, link)
    assert torch.load("best.pt") == -1
for folder in ("kept", "runs/6"):
    os.symlink(folder, "draft")
    os.replace("draft", "newest")
    assert os.readlink("newest") == folder and os.path.isfile("newest/old.txt")
assert open("newest/old.txt").read() == open("newest/../6/old.txt").read() == "old"
os.symlink("loop", "loop")
assert os.path.islink("loop") and not os.path.exists("loop")

with open("log.txt", "a") as log:
    log.write("new")
assert pathlib.Path("log.txt").read_text() == "oldnew"
os.makedirs("runs/7")
numpy.save("runs/7/a.npy", [1])
gzip.open("runs/7/b.gz", "wb").close()
tarfile.open("runs/7/c.tar", "w").close()
assert sorted(glob.glob("runs/*/*")) == ["runs/6/old.txt", "runs/7/a.npy", "runs/7/b.gz", "runs/7/c.tar"]
os.replace("runs/6", "runs/latest")
shutil.copy2("runs/latest/old.txt", "runs/copy.txt")
assert sorted(os.listdir("runs")) == ["7", "copy.txt", "latest"]

with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as draft:
    draft.write("draft")
shutil.move(draft.name, "log.txt")
assert open("log.txt").read() == "draft"
with sqlite3.connect("study.db") as study:
    study.execute("create table trials (x)")

shutil.rmtree("runs")
os.remove("best.pt")
assert not os.path.exists("runs/latest/old.txt") and not os.path.exists("best.pt")
os.mkdir("runs")
assert os.listdir("runs") == []
os.chdir("runs")
assert os.path.basename(os.getcwd()) == "runs" and open("../log.txt").read() == "draft"
os.chdir("..")
for refused, call in [
    (FileNotFoundError, lambda: open("nowhere/file", "w")),
    (FileExistsError, lambda: open("log.txt", "x")),
    (OSError, lambda: os.rmdir("kept")),
]:
    with pytest.raises(refused):
        call()
"""
REDIRECTED = """
import pathlib, sys
from gradviz.scratch.redirect import redirect_to
redirect_to(pathlib.Path(sys.argv[1]), [])
"""
PAST_THE_FUNCTIONS = """
with pytest.raises(PermissionError):
    io.FileIO("study.db", "w")
"""


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def worked_in(folder, code, *arguments):
    for name in ("best.pt", "log.txt", "runs/6/old.txt", "kept/old.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("old")
    (folder / "study.db").touch()
    (folder / "link.pt").symlink_to("kept/old.txt")
    (folder / "newest").symlink_to("runs")
    before = contents(folder)
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return contents(folder) != before


def test_file_functions_work_as_they_do_on_the_disk_and_leave_it_alone(tmp_path):
    (tmp_path / "scratch").mkdir()
    assert worked_in(tmp_path / "plain", WORK)
    assert not worked_in(tmp_path / "project", REDIRECTED + WORK + PAST_THE_FUNCTIONS, tmp_path / "scratch")
