"""Installs the last commit as a user would, from a wheel and from git, and runs it with no C compiler on PATH.

    python tests/support/installing.py python3.11 python3.14

Each Python that is named gets a new environment, in a temporary folder. pip must be able to reach its index.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
JOB = """
import importlib.util, shutil, subprocess, sys
import numpy as np, plait

assert plait.__file__.startswith(sys.prefix), plait.__file__
assert not any(map(shutil.which, ["cc", "gcc", "clang", "as", "ld"])) and not importlib.util.find_spec("pygraphviz")
x, w = np.random.default_rng(0).standard_normal((2, 200, 200), np.float32) / 8
plait.trace(lambda x: plait.tanh(x @ w), x=plait.spec("float32", "n", 200), outputs=["y"]).save("model.onnx")
model, y = plait.load("model.onnx"), np.tanh(x @ w)
np.testing.assert_allclose(model.run({"x": x})["y"], y, atol=1e-4)
slope = plait.jit(plait.grad(lambda x: plait.sum(model(x))))(x)
np.testing.assert_allclose(np.asarray(slope), (1 - y * y) @ w.T, atol=1e-4)
np.testing.assert_array_equal(np.asarray(plait.jit(lambda x: plait.callback(np.negative, x, x))(x)), -x)

np.save("in.npy", x)
subprocess.run("plait run model.onnx -i x=in.npy -o out.npz".split(), check=True, stdout=subprocess.DEVNULL)
np.testing.assert_allclose(np.load("out.npz")["y"], y, atol=1e-4)
refused = subprocess.run("plait inspect model.onnx --html report.html".split(), capture_output=True, text=True)
assert refused.returncode and "pygraphviz" in refused.stderr and "Traceback" not in refused.stderr, refused.stderr
print("Python", sys.version.split()[0], "runs the job")
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def wheel_in(folder):
    """It must hold every file of the package, Python or not."""
    run("git", "clone", "--quiet", ROOT, checkout := folder / "checkout")
    wanted = {path.relative_to(checkout / "src").as_posix() for path in checkout.glob("src/**/*") if path.is_file()}
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, checkout)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not (missing := wanted - set(archive.namelist())), f"the wheel lacks {missing}"
    print(f"{wheel.name} holds", *sorted(name for name in wanted if not name.endswith(".py")), flush=True)
    return wheel


def check(python, sources, folder):
    run(python, "-m", "venv", folder / "venv")
    programs = folder / "venv" / "bin"
    # pip is left git, and nothing else that could build a dependency from source.
    (programs / "git").symlink_to(shutil.which("git"))
    own = {"PATH": str(programs), "PYTHONPATH": "", "HF_HUB_OFFLINE": "1"}
    for number, source in enumerate(sources):
        (work := folder / str(number)).mkdir()
        options = {"cwd": work, "env": os.environ | own | {"PLAIT_CACHE_DIR": str(work / "cache")}}
        print(f"{source}:", flush=True)
        run(programs / "pip", "install", "--quiet", "--no-compile", source, **options)
        run(programs / "python", "-c", JOB, **options)
        run(programs / "pip", "uninstall", "--quiet", "--yes", "plait", **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pythons", nargs="*", default=[sys.executable])
    pythons = parser.parse_args().pythons
    with tempfile.TemporaryDirectory() as folder:
        sources = [wheel_in(Path(folder)), f"git+{ROOT.as_uri()}"]
        for number, python in enumerate(pythons):
            check(python, sources, Path(folder, str(number)))


if __name__ == "__main__":
    main()
