"""Uses each dependency once, through the product. Run it in an empty folder."""

import contextlib
import io
from pathlib import Path

import distributed
import numpy as np
import pooch
import torch
from onnx import TensorProto, helper, numpy_helper

import cumulantnet as cn
from cumulantnet import machines, plots, tasks
from cumulantnet.cli import _COMMANDS, main


def run(command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(command.split()) == 0, command
    return printed.getvalue()


def square(seed: int) -> dict[str, int]:
    return {"square": seed**2}


for name in _COMMANDS:
    assert "--help" in run(f"{name} --help")
assert main(["train", "--steps", "0", "xor"]) == 2

samples, labels = tasks.xor().sample(400, seed=0)
rows = "".join(f"{x:.5f},{y:.5f},{['Bär', 'Löwe'][label]}\n" for (x, y), label in zip(samples, labels, strict=True))
Path("xor.csv").write_text("Länge,Höhe,label\n" + rows, "cp1252")
attributes = "@attribute a real\n@attribute b real\n@attribute c {Bär,Löwe}"
Path("xor.arff").write_text(f"@relation xor\n{attributes}\n@data\n{rows}", "utf-8")
run("estimate xor.arff --components 2 --out stats")
assert cn.load("stats").class_names == ("Bär", "Löwe")
run("train xor.csv --components 2 --width 8 --steps 300 --lr 0.02 --backend torch --out model")
assert tasks.accuracy(cn.load_model("model"), samples, labels) > 0.8
run("explain model xor.csv --input-order 2 --out report.html")
run("render --order 2 --out diagrams")
run("generate --truncation 2 --activation z+z^3 --backend torch --out kernel.py")

model, noise = cn.mlp([2, 4, 1], torch.nn.ReLU(), seed=0), cn.Cumulants(torch.zeros(2), torch.eye(2))
compiled, plain = (cn.propagate(model, noise, backend=backend) for backend in ("numba", "torch"))
torch.testing.assert_close(compiled.cov, plain.cov)

ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 2]) for name in "xy"]
weight = numpy_helper.from_array(np.diag(np.float32([2, 3])), "w")
graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "scale", ends[:1], ends[1:], [weight])
Path("scale.onnx").write_bytes(
    helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
)
assert cn.propagate(cn.load_model("scale.onnx"), noise, backend="torch").cov.tolist() == [[4, 0], [0, 9]]

assert np.isfinite(machines.capacity("committee", 3))
plots.histogram(samples[:, 0]).figure.savefig("histogram.png")
assert callable(pooch.HTTPDownloader(timeout=30))
loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
with distributed.LocalCluster(
    n_workers=1, processes=False, scheduler_kwargs={"dashboard": False}, **loopback
) as cluster:
    assert cn.sweep(square, [{}], 3, scheduler=cluster.scheduler_address).values("square").tolist() == [0, 1, 4]
