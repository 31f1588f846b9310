"""Jobs whose workers torchrun, Lightning or Ray starts. They talk over loopback alone."""

import importlib.util
import os
import site
import socket
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.uninstalled

REPORT = """
    import os, pathlib, torch

    def report():
        kept = torch.empty(9, device="cuda")
        seen = f"{torch.cuda.get_allocator_backend()} {torch.cuda.memory_allocated()}"
        pathlib.Path(os.environ["REPORTS"], f"{os.getpid()}.report").write_text(seen)
"""
TWO_WORKERS = ["pagequilt 512"] * 2


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"there is no {module}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def reports_of(folder, script, *arguments, **variables):
    (folder / "job.py").write_text(textwrap.dedent(REPORT) + textwrap.dedent(script))
    environment = os.environ | {"REPORTS": str(folder), "GLOO_SOCKET_IFNAME": "lo"} | variables
    subprocess.run([sys.executable, *arguments, "job.py"], cwd=folder, env=environment, check=True)
    return [path.read_text() for path in folder.glob("*.report")]


def torchrun():
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return "-m", "torch.distributed.run", "--nproc-per-node=2", *address


def test_the_launcher_reaches_torchruns_ranks(tmp_path):
    assert reports_of(tmp_path, "report()", "-m", "pagequilt", *torchrun()) == TWO_WORKERS


def test_the_variable_reaches_torchruns_ranks(tmp_path):
    if not any(os.path.exists(f"{folder}/pagequilt.pth") for folder in site.getsitepackages()):
        pytest.skip("the package is not installed in site-packages")
    assert reports_of(tmp_path, "report()", *torchrun(), PAGEQUILT_ENABLE="1") == TWO_WORKERS


@needs("lightning")
def test_the_launcher_reaches_lightnings_ranks(tmp_path):
    script = """
        import lightning

        class Model(lightning.LightningModule):
            def predict_step(self, batch):
                report()

        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True)
        trainer.predict(Model(), torch.utils.data.DataLoader([0, 1]))
    """
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    assert reports_of(tmp_path, script, "-m", "pagequilt", **variables) == TWO_WORKERS


@needs("ray")
def test_the_launcher_reaches_rays_workers(tmp_path):
    script = """
        import ray

        @ray.remote(num_gpus=0.5)
        class Worker:
            def run(self):
                report()

        resources = {"num_cpus": 2, "num_gpus": 1, "object_store_memory": 10**8}
        ray.init("local", include_dashboard=False, **resources)
        workers = [Worker.remote() for _ in range(2)]
        ray.get([worker.run.remote() for worker in workers])
    """
    # Without this file, Ray asks the clouds' metadata services where it is, whatever its settings.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    on_loopback = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    found = reports_of(tmp_path, script, "-m", "pagequilt", HOME=str(tmp_path), **on_loopback)
    assert found == TWO_WORKERS
