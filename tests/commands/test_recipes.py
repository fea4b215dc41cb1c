from pathlib import Path

import pytest

import uqtool
from uqtool.commands.recipes import read_recipe

SHIPPED = sorted(Path(__file__).parents[2].glob("recipes/*.yaml"))
CLEAN = "steps:\n  - fit-head:\n      data: d.csv\n      max-rows: 50\n      overwrite: true\n"


def read(tmp_path, content):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recipe(path)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_recipe_is_valid(path):
    assert read_recipe(path)


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("steps", "Steps")
        .replace("fit-head", "Fit_Head")
        .replace("max-rows", "Max Rows"),
        CLEAN.replace("true", "yes").replace("data:", "--data:") + "      task:\n",
        "fit-head: {data: d.csv, max_rows: '50', overwrite: on}",
        "x-shared: &s {data: d.csv, max-rows: 9}\nsteps:\n- fit-head: {<<: *s, max-rows: 50, "
        "overwrite: true}",
    ],
)
def test_a_recipe_as_people_type_it_reads_as_the_clean_one(tmp_path, variant):
    assert read(tmp_path, variant) == read(tmp_path, CLEAN)


def test_values_mean_what_their_option_takes(tmp_path):
    text = (
        "fit-head: {data: 007, head: vc, vc-beta: 1e-3, label-map: {yes: no}, ood: svhn, "
        "label-column: no}"
    )

    ((_, options),) = read(tmp_path, text)

    assert (options.data, options.vc_beta, options.label_map) == ("007", 0.001, ["yes=no"])
    assert (options.ood, options.label_column) == (["svhn"], ["no"])


ALIASES = "x-0: &a0 [x]\n" + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "      data: e.csv\n", "line 6: 'data' is given twice"),
        (CLEAN + "      max_rows: 5\n", "given twice"),
        (CLEAN + "      hed: vc\n", "Did you mean --head"),
        (CLEAN + "      seed: many\n", "--seed is 'many'"),
        (CLEAN + "  - evaluat\n", "step 2: there is no command"),
        (CLEAN + "  - predict: {data: x}\n", "needs --out"),
        (CLEAN.replace("      ", "    "), "indented further"),
        (CLEAN.replace("      ", "\t"), "indented by spaces"),
        ("", "has no steps"),
        ("[" * 22 + "]" * 22, "nested over 20"),
        pytest.param("[" * 5000, "nested over 20", id="deep"),
        pytest.param("#" * 2**21, "Split the recipe", id="large"),
        pytest.param(ALIASES + CLEAN, "aliases expand", id="aliases"),
        ("steps: &loop [*loop]", "aliases expand"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(uqtool.InputError, match=message):
        read(tmp_path, content)


@pytest.mark.fits("with no search")
def test_steps_run_in_order_and_stop_at_a_gate(cli, given, no_page):
    steps = (
        f"- fit-head: {{data: {given.table}, hidden: none}}\n- evaluate: {{require: nll<=0}}\n- "
        f"predict: {{data: {given.table}, out: p.csv}}\n"
    )
    Path("good.yaml").write_text(steps)
    Path("bad.yaml").write_text(steps + "- cache: {cleer: true}\n")

    cli("run", "bad.yaml", code=2)
    assert not Path("uq-checkpoint").exists()
    cli("run", "good.yaml", code=3)
    assert Path("uq-report/report.json").exists() and not Path("p.csv").exists()
