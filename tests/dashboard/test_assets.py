"""The page and its assets, as the trigger serves them."""

import gzip
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import azure.functions as func
import pytest

from steptrain.dashboard import assets
from steptrain.dashboard.assets import link
from triggers import dashboard


def fetch(name=None, **headers):
    headers = {key.replace("_", "-"): value for key, value in headers.items()}
    route = {"asset": name} if name else {}
    return dashboard.serve(func.HttpRequest("GET", "/api/dashboard", headers=headers, route_params=route, body=b""))


def asset_names():
    return re.findall(r'"/api/dashboard/([^"]+)"', fetch().get_body().decode())


def test_the_page_names_three_assets_that_are_cached_for_good():
    names = asset_names()
    assert sorted(name.partition("-")[0] for name in names) == ["app", "charts", "style"]
    for name in names:
        plain, packed = fetch(name), fetch(name, accept_encoding="br, gzip;q=0.5")
        assert "immutable" in packed.headers["Cache-Control"]
        assert packed.headers["Content-Encoding"] == "gzip"
        assert gzip.decompress(packed.get_body()) == plain.get_body()


@pytest.mark.parametrize("accepted", ["", "identity", "gzip;q=0", "br, gzip; q=0.0"])
def test_a_caller_that_takes_no_gzip_gets_none(accepted):
    assert fetch(accept_encoding=accepted).get_body().startswith(b"<!doctype html>")


def test_the_page_is_checked_each_time_and_sent_only_if_it_changed():
    page = fetch()
    assert page.headers["Cache-Control"] == "no-cache"
    assert fetch(if_none_match=page.headers["ETag"]).status_code == 304
    assert fetch(if_none_match='W/"older"').status_code == 200


def test_the_policy_allows_nothing_inline_and_no_other_origin():
    policy = {name: rest for name, *rest in map(str.split, fetch().headers["Content-Security-Policy"].split(";"))}
    assert policy["default-src"] == policy["frame-ancestors"] == ["'none'"]
    assert policy["script-src"] == policy["style-src"] == policy["connect-src"] == ["'self'"]
    assert policy["img-src"] == ["data:"]
    assert policy["require-trusted-types-for"] == ["'script'"]


@pytest.mark.parametrize("name", ["app-0000000000000000.js", "index.html", "../assets.py"])
def test_other_names_are_not_found_and_that_is_not_cached(name):
    response = fetch(name)
    assert (response.status_code, response.headers["Cache-Control"]) == (404, "no-store")


def test_the_chart_library_is_found_without_importing_it():
    probe = "import sys; from steptrain.dashboard import assets; assets.find(''); print('uplot' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "False"


def test_a_missing_chart_library_is_named(monkeypatch):
    monkeypatch.setattr(assets, "_assets", assets._assets.__wrapped__)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    response = fetch()
    assert response.status_code == 500
    assert b"pip install uplot-python" in response.get_body()


def test_every_module_is_in_the_script():
    folder = Path(assets.__file__).with_name("static") / "js"
    joined = re.findall(r"^// ([\w-]+\.js)$", link(folder / "main.js"), re.MULTILINE)
    assert sorted(joined) == sorted(path.name for path in folder.rglob("*.js"))


def test_modules_are_joined_once_each_after_what_they_need(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.js").write_text('import { b } from "./sub/b.js";\nimport {\n  c,\n} from "./c.js";\nb(c);\n')
    (tmp_path / "sub/b.js").write_text('import { c } from "../c.js";\nexport function b() {}\n')
    (tmp_path / "c.js").write_text("export const c = 1;\n")
    code = [line for line in link(tmp_path / "a.js").splitlines() if line and not line.startswith("//")]
    assert code == ["const c = 1;", "function b() {}", "b(c);"]


@pytest.mark.parametrize("line", ['import { b as c } from "./b.js";', 'import b from "./b.js";', "export default 1;"])
def test_what_cannot_be_joined_is_refused(tmp_path, line):
    (tmp_path / "a.js").write_text(line + "\n")
    with pytest.raises(ValueError, match=r"a\.js: only named imports"):
        link(tmp_path / "a.js")
