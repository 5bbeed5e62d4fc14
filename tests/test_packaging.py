import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import bayes_cardio as bc

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow_file


def enforce_permissions(command):
    """Root ignores file modes, unless it drops that capability."""
    drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    return [*drop, *command] if os.geteuid() == 0 else command


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's permissions")
def test_wheel_runs_demo_with_read_only_install_and_home(tmp_path):
    source = tmp_path / "source"
    installed = tmp_path / "installed"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=ignored)
    subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(installed)
    for file in (source / "bayes_cardio").rglob("*.*"):
        assert (installed / file.relative_to(source)).exists()
    for file in (source / "data").glob("*.*"):  # the example studies among them
        assert (installed / "bayes_cardio" / file.relative_to(source)).exists()
    home = tmp_path / "home"
    temporary = tmp_path / "temporary"
    home.mkdir()
    temporary.mkdir()
    subprocess.run(["chmod", "-R", "a-w", installed, home], check=True)

    program = "import bayes_cardio.cli as cli; print(cli.__file__); cli.main()"
    process = subprocess.run(
        enforce_permissions([sys.executable, "-c", program, "demo"]),
        cwd=tmp_path,
        env={
            "PATH": os.environ["PATH"],
            "PYTHONPATH": installed,
            "HOME": home,
            "TMPDIR": temporary,
        },
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert not [*home.iterdir(), *installed.rglob("__pycache__"), *temporary.glob("bayes_cardio*")]
    assert process.stdout.startswith(str(installed))
    report = tmp_path / "bayes-cardio-demo" / "report.html"
    assert process.stdout.strip().endswith(str(Path(*report.parts[-2:])))
    assert "NUTS" in report.read_text(encoding="utf-8")
    assert bc.load(report.with_name("nuts.nc")).converged


def test_ci_runs_readme_test_command():
    readme = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    (command,) = (line for line in readme if ".venv/bin/pytest" in line)
    assert command in (ROOT / ".ci" / "run").read_text()
