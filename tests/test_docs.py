"""The manual's code, the notebooks and the benchmarks all run."""

import functools
import json
import re
import shlex
import sys
import types
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
import throughput
import toys
import tyro
from nbclient import NotebookClient

from agents import cli
from agents.cli import common, flags
from jaxenv import coloring

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OWN_NETWORK_WAS_USED = """
import jax
from jaxenv.coding import bitstream
assert len(result.members) == 12 and best.scores == [max(result.scores)]
seen = coding.reset(jax.random.key(0), train)[1].observation
logits = Mine(30).apply(best.policy, seen._replace(features=seen.features[None]))
assert best.agent.act(best.policy, seen, train) == logits.argmax()
assert bitstream.decode(encoded.stream).shape == (512, 512, 3)
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks_run(page, tmp_path, monkeypatch, request):
    if page.name == "README.md":
        request.getfixturevalue("optimized")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    exec("\n".join(blocks(page, "python")), vars(module))


def test_every_command_shown_has_valid_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    coloring.touching_cells(2).save("mine.safetensors")  # fine-tuning measures its objects
    text = "\n".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"(?:^|&& |srun )jaxenv (.*)", text, re.MULTILINE)
    commands = [shlex.split(line, comments=True) for line in lines if "--help" not in line]
    assert len(commands) > 20

    def parse_only(function, **options):
        tyro.cli(idle(function), **options)

    for arguments in commands:
        if arguments[0] != "train":
            with monkeypatch.context() as patch:  # parse the flags, but leave the work undone
                patch.setattr(common, "tyro", SimpleNamespace(cli=parse_only, conf=tyro.conf))
                assert cli.main(arguments) == 0, arguments
        elif not re.search(
            "model:|gymnax:|mine:|--config|gs://|--init-from runs", " ".join(arguments)
        ):
            flags.parse(arguments[1:])


def test_the_readmes_way_from_photos_to_files_runs(tmp_path, monkeypatch, cli, tiny_model):
    """Its commands as they stand, with small sizes and a small classifier added."""
    monkeypatch.chdir(tmp_path)
    toys.write_photos(tmp_path / "photos", 4), toys.write_photos(tmp_path / "other_photos", 1)
    model, size = ("--model", tiny_model), ("--size", 64, 64)
    small = {
        "encode": model,
        "build": (*model, *size),
        "compare": size,
        "report": (),
        "inspect": (),
    }
    small["train"] = ("--total-steps", 54, "--num-envs", 2)
    (block,) = (block for block in blocks(PAGES[0], "sh") if "jaxenv build coding" in block)
    for line in re.findall("^jaxenv (.*)", block, re.MULTILINE):
        arguments = shlex.split(line, comments=True)
        cli(*arguments, *small[arguments[0]])
    assert len(list(tmp_path.glob("coded/*.hevc"))) == 4
    assert json.loads((tmp_path / "results/compare/comparison.json").read_text())["photos"] == [
        "0.png"
    ]


def test_the_example_of_own_parts_is_short_and_uses_no_private_name():
    cells = nbformat.read(ROOT / "examples/own_network.ipynb", as_version=4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert len(code.split("\n")) <= 40 and not re.search(r"\b_[a-z]", code)


def test_the_accelerator_benchmark_needs_none_of_the_other_libraries(spawn):
    script = f"""
import sys
missing = "PIL tifffile tyro safetensors chex matplotlib gymnax gymnasium av skimage"
sys.modules.update(dict.fromkeys(missing.split()))
sys.path.append({str(ROOT / "benchmarks")!r})
import accelerator, golden
from jaxenv import coding, coloring
accelerator.PQN(coding).resolved(coding.Params(coding.sample_dataset()))
accelerator.Counterfactual(coloring).resolved(coloring.Params(coloring.touching_cells(1)))
golden.coding_dataset()
print(*accelerator.population(1, 0))
"""
    assert "hierarchy x 1" in toys.finished(spawn("-c", script))


def idle(function):
    def nothing(*_, **__):
        pass

    return functools.update_wrapper(nothing, function)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda p: p.name)
def test_notebooks_run_and_draw_and_print_no_arrays(path, tmp_path, tiny_model):
    notebook = nbformat.read(path, as_version=4)
    (sizes,) = (cell for cell in notebook.cells if "sizes" in cell.metadata.get("tags", ()))
    sizes.source = f"TOTAL_STEPS, WIDTHS, CLASSIFIER = 24, (8,), {str(tiny_model)!r}"
    if path.stem == "own_network":
        notebook.cells.append(nbformat.v4.new_code_cell(OWN_NETWORK_WAS_USED))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert any("image/png" in data for data in shown)
    assert max(len(data.get("text/plain", "")) for data in shown) < 500


def test_the_throughput_benchmark_reports_each_row(tmp_path):
    throughput.main(only="coding", batches=(4,), pictures=4, seconds=0, output=tmp_path)
    rows = json.loads((tmp_path / "throughput.json").read_text())["rows"]
    assert {"coding, NumPy x 1", "bare gather x 4", "coding x 4"} < set(rows)
    assert (tmp_path / "throughput.png").exists()
