"""The manual's commands, on small stand-ins for the files that they name."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.helpers import GOLDEN, column, load, table, write
from tests.launch import ROOT, Job
from tests.trainers import click_rows, molecule_rows, rating_rows, regression_rows, sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")
PAGES = sorted([ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")])
# Added to a command that trains, to keep it short.
BRIEF = {
    "train_autoencoder.py": "--num_epochs 1",
    "train_ads_mlp.py": "--epochSize 200",
    "train_textnas.py": "--num_epochs 1 --child_out_filters 8 --max_input_length 6",
    "train_graph.py": "--max_epoch 1",
    "train_gp.py": "--max_epoch 1 --num_sets 4 --subsample_size 4",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text().replace("\\\n", ""), re.S)


def stand_ins(page):
    ratings, clicks = rating_rows(0), click_rows(0)
    files = {"ratings.csv": ratings, "pairs.csv": ratings, "newcomer.csv": [ratings[0], "ada,i1,5"]}
    files |= {f"{part}/a.txt": [row.replace(",", "\t") for row in ratings[1:]] for part in ("TRAIN", "VALID", "TEST")}
    files |= {"clicks.csv": clicks, "reviews.csv": sentence_rows(0), "new.txt": ["a good film"]}
    files |= {"molecules.csv": molecule_rows(0), "table.csv": regression_rows(0)}
    files["new.csv"] = {"graph": molecule_rows(1), "gp": regression_rows(1)}.get(page.stem, clicks)
    files |= {"days_6_to_12.csv": clicks, "day_13.csv": click_rows(1)}
    files["loader.json"] = ['{"train": "clicks.csv", "label": "click", "denseFeatureNames": ["price"]}']
    for name, lines in files.items():
        write(name, lines)
    for source, name in (("textnas/data", "data"), ("autofis/data", "data"), ("textnas/data/sst/trees", "trees")):
        shutil.copytree(GOLDEN / source, name, dirs_exist_ok=True)
    shutil.copytree(GOLDEN / "graph/preprocessed", "tests/golden/graph/preprocessed")
    copies = {
        "arc.json": "textnas/model_arc.json",
        "model.pth": "textnas/model.pth",
        "config.yaml": "autofis/config.yaml",
    }
    copies |= {"new_x.txt": "autofis/data/train_x.txt", "qm8_lanczos_net.yaml": "graph/tiny_lanczos_net.yaml"}
    copies |= {"train.yaml": "gp/config.yaml", "regression.yaml": "gp/config.yaml", "table.data": "gp/table.data"}
    for name, source in (copies | {"model_snapshot_final.pth": "gp/model_snapshot_final.pth"}).items():
        shutil.copy(GOLDEN / source, name)


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "adapting"], ids=lambda page: page.stem)
def test_commands_run_and_links_lead_somewhere(page):
    stand_ins(page)
    for line in "".join(blocks(page, "sh")).splitlines():
        if re.match(r"python (train|prepare)_", line) and "train_autoencoder.py --benchmark" not in line:  # 4 GB
            _, script, *flags = shlex.split(line, comments=True)
            applies = "--predict" in flags and "--data_path" not in flags
            Job(script, *flags, *BRIEF.get(script, "").split() * (not applies), cwd=Path.cwd()).ends(0)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in re.findall(r"^#+-(.*)", linked.read_text().lower().replace(" ", "-"), re.M)


def test_the_guides_new_loss_flag_metric_and_layer():
    shutil.copytree(ROOT / "common", "common")
    script = (ROOT / "train_ads_mlp.py").read_text()
    for diff in blocks(ROOT / "docs/adapting.md", "diff"):
        lines = diff.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if line[0] != "+")
        after = "".join(line[1:] for line in lines if line[0] != "-")
        assert script.count(before) == 1
        script = script.replace(before, after)
    copy = Path(write("train_ads_mlp.py", [script])).absolute()
    write("a.csv", ["site,click", *(f"s{n % 2},{n % 2}" for n in range(400))])
    Job(copy, "--train_data=a.csv", "--predict=a.csv", "--output_dir=out", "--l2=0", cwd=Path.cwd()).ends(0)
    assert "block.0.weight" in load()["model"]
    assert column()[:2] == pytest.approx([0.05, 0.95], abs=0.035)  # the smoothed labels

    free = column("squared_logit", "out/metrics.csv")
    flags = ["--train_data=a.csv", "--output_dir=held", "--l2=0", "--z_loss=1"]
    Job(copy, *flags, "--stop_after_steps=5", cwd=Path.cwd()).ends(75)
    assert "--z_loss (was 1.0, now 2.0)" in Job(copy, *flags, "--z_loss=2", cwd=Path.cwd()).ends(2).err
    Job(copy, *flags[:-1], cwd=Path.cwd()).ends(0)
    held = column("squared_logit", "held/metrics.csv")
    assert len(held) == len(free) and held[-1] < free[-1] / 10


def test_the_guides_graph_network_and_format():
    shutil.copytree(ROOT / "common", "common")
    additions = "\n\n".join(blocks(ROOT / "docs/adapting.md", "python"))
    script = (ROOT / "train_graph.py").read_text().replace("def build_model", f"{additions}\n\ndef build_model")
    words = [f"{n:b}" for n in range(2, 400)]
    write("words.txt", [f"{word} {word.count('01')}" for word in words])
    _, name, *flags = blocks(ROOT / "docs/adapting.md", "sh")[1].split()
    Job(Path(write(name, [script])).absolute(), *flags, cwd=Path.cwd()).ends(0)
    errors = [float(row["prediction"]) - row["word"].count("01") for row in table("runs/train_graph/predictions.csv")]
    assert len(errors) == len(words) and sum(map(abs, errors)) / len(errors) < 0.3
