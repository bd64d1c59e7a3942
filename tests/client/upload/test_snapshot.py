import pytest

from steptrain.client.upload.snapshot import take_snapshot
from steptrain.errors import InputError, TooLargeError
from tests.support.desk import posix_only
from tests.support.photos import noise, save
from tests.support.shelf import write_tree


def packed(folder, files=None, elsewhere=()):
    write_tree(folder, {"net.py": ""} | (files or {}))
    snapshot = take_snapshot(folder, [folder / "net.py"], [folder / name for name in elsewhere])
    return {name for name in snapshot.files if not name.endswith("ignore")} - {"net.py"}


def test_secrets_environments_caches_and_weights_stay_behind_whatever_is_unignored(desk):
    behind = """
        .env .env.local deploy/prod.env cert.PEM id_rsa local.settings.json .netrc .aws/credentials .git/config
        py311/pyvenv.cfg py311/lib/x.py env/conda-meta/history env/x.py __pycache__/x.pyc .ipynb_checkpoints/x.py
        .steptrain/key other-home/host.lock other-home/key best.pt out/model.safetensors model.onnx
    """
    files = dict.fromkeys(behind.split(), "") | {".steptrainignore": "!*\n!.env"}
    files["service-account.json"] = '{"private_key": "-----BEGIN PRIVATE KEY-----\\n..."}'
    kept = {"models/block.py", "utils.py", "config.yaml", "venv/tools.py", "environment.py"}
    assert packed(desk.folder, files | dict.fromkeys(kept, "")) == kept


def test_nearer_ignore_files_and_steptrainignore_win(desk):
    files = {
        ".gitignore": "*.txt\r\nbuild/\r\n/top.py\r\n!\r\nlocal.py\r\n",
        ".steptrainignore": "!local.py\nnotes/\n".encode("utf-16"),
        "sub/.gitignore": "\ufeff!keep.txt\n",
    }
    gone, kept = (
        {"a.txt", "sub/a.txt", "build/x.py", "top.py", "notes/x.md"},
        {"sub/keep.txt", "sub/top.py", "local.py"},
    )
    assert packed(desk.folder, files | dict.fromkeys(gone | kept, "")) == kept


def test_the_repositorys_ignores_reach_a_project_inside_it_unless_they_hide_it_whole(desk):
    write_tree(desk.folder, {".git/HEAD": "", ".gitignore": "private.yaml\nscratch/"})
    assert packed(desk.folder / "project", {"private.yaml": "", "public.yaml": ""}) == {"public.yaml"}
    assert packed(desk.folder / "scratch", {"public.yaml": ""}) == {"public.yaml"}


def test_data_stays_behind_but_a_package_called_data_travels(desk):
    files = dict.fromkeys(["data/mnist.gz", "data/loader.py", "photos/a/1.png", "input.txt", "other.txt"], "")
    assert packed(desk.folder, files, ["photos", "input.txt"]) == {"data/loader.py", "other.txt"}


def test_media_and_bulk_data_stay_behind_and_are_told(desk):
    bulk = "images/1.jpg images/2.JPG new/a.webp a.wav b.mp4 c.tar.gz more/x.npz more/x.parquet more/train.csv"
    files = dict.fromkeys(bulk.split(), "") | {"more/digits": b"\0\0\x08\x01\0\0\0\x01\x07", "ops.so": b"\x7fELF\0"}
    save(noise(0), desk.folder / "images/unnamed", "PNG")
    assert packed(desk.folder, files | {"images/draw.py": "", ".gitignore": "!*.jpg"}) == {"images/draw.py", "ops.so"}
    notice = take_snapshot(desk.folder, [], []).notice
    assert "(4 in more/, 3 in images/, a.wav, b.mp4, c.tar.gz and 1 more)" in notice and ".steptrainignore" in notice


def test_steptrainignore_takes_back_data_and_dot_files_but_not_what_the_spec_names(desk):
    back = {"logo.png", "assets/deep/a.wav", "data/vocab.json", ".settings.yaml", ".hydra/config.yaml"}
    gone = {"other.png", "data/other.json", "photos/logo.png", "rows.csv", ".other/logo.png"}
    lines = "!logo.png !assets/ !data/vocab.json !.settings.yaml !.hydra/ !photos/ !rows.csv".replace(" ", "\n")
    files = dict.fromkeys(back | gone, "") | {".steptrainignore": lines}
    assert packed(desk.folder, files, ["photos", "rows.csv"]) == back


def test_dot_files_stay_behind_and_secrets_by_name_cannot_be_taken_back(desk):
    secrets = ".huggingface/token .secrets/a .vault-token .s3cfg token.json credentials.yaml prod.env.local"
    kept = {"credentials.py", "prod.env.py", "tokenizer.json", "tokenizer_config.json"}
    hidden = {".bashrc", ".tool/auth.py"}
    assert packed(desk.folder, dict.fromkeys([*secrets.split(), *kept, *hidden], "")) == kept
    assert packed(desk.folder, {".steptrainignore": "!*"}) == kept | hidden
    assert "what may be secret (.huggingface/, " in take_snapshot(desk.folder, [], []).notice


@posix_only
def test_a_link_does_not_bring_in_a_dot_file(desk):
    (write_tree(desk.folder, {".tool/auth": ""}) / "notes").symlink_to(".tool/auth")
    assert packed(desk.folder) == set()


@posix_only
def test_links_are_followed_only_to_what_would_travel_anyway(desk):
    project = write_tree(desk.folder / "project", {"lib/x.py": "", ".env": "", ".ssh/config": ""})
    write_tree(desk.folder, {"outside/secret.py": ""})
    links = {"alias": "lib", "out": "../outside", "notes": ".env", "conf": ".ssh/config", "lib/up": "..", "lost": "no"}
    for name, target in links.items():
        (project / name).symlink_to(target)
    with pytest.warns(UserWarning, match="out is left out"):
        assert packed(project) == {"lib/x.py", "alias/x.py"}


def test_an_ignored_entry_file_is_an_error(desk):
    with pytest.raises(InputError, match=r"net\.py would not be uploaded"):
        packed(desk.folder, {".gitignore": "*.py"})


def test_over_the_limit_the_largest_files_are_named(desk):
    with (desk.folder / "dump.db").open("wb") as file:
        file.truncate(101 * 2**20)
    with pytest.raises(TooLargeError, match=r"100 MiB.*largest: dump\.db \(105\.9 MB\).*\.steptrainignore"):
        packed(desk.folder)
