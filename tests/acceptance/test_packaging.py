import json
import subprocess
import sys
import venv

import pytest

from tests.support import ROOT, clean_environment, host, need_program, vm
from workers.server import OPTIONS
from workers.services import SERVICES

pytestmark = pytest.mark.packaging


def test_the_installed_wheel_works_in_a_folder_with_someone_elses_modules(up, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    venv.create(tmp_path / "venv", with_pip=True)
    install = [tmp_path / "venv/bin/pip", "install", "--quiet", "--constraint", ROOT / "requirements-dev.txt"]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
    folder = tmp_path / "stack-0"
    for module in ("celeryconfig.py", "flowerconfig.py", "workers/__init__.py", "scheduler.py", "data/celeryconfig.py"):
        (folder / module).parent.mkdir(parents=True, exist_ok=True)
        (folder / module).write_text("raise SystemExit('a foreign module was imported')")

    stack = up(program=str(tmp_path / "venv/bin/berth"), CELERY_BROKER_URL="memory://")
    stack.berth.apply({"hosts": [host("h")], "vms": [vm("a")]})
    assert stack.run("vm", "create", "b", "--cpu", "1", "--memory", "1GiB").stdout == "b is scheduled on h\n"


def test_the_compose_file_has_the_services_and_defaults_of_berth_up_and_makes_its_own_password(tmp_path):
    command = [need_program("docker-compose"), "-f", ROOT / "docker-compose.yml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env=clean_environment()))["services"]
    assert services.keys() == {"secrets", "redis", *SERVICES}
    assert all(services[name]["command"] == ["run", name] for name in SERVICES)
    redis_words = services["redis"]["command"]
    assert {name: redis_words[redis_words.index(f"--{name}") + 1] or '""' for name in OPTIONS} == OPTIONS
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}

    def make_secrets(folder):
        folder.mkdir(exist_ok=True)
        subprocess.run([word.replace("$$", "$") for word in services["secrets"]["entrypoint"]], cwd=folder, check=True)
        return (folder / "redis-url").read_text()

    url = make_secrets(tmp_path / "one")
    assert url == make_secrets(tmp_path / "one") != make_secrets(tmp_path / "two")
    assert (tmp_path / "one/password.conf").read_text().split()[1] in url
