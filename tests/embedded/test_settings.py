from steptrain.embedded.home import host_settings
from steptrain.system.host_config import ACTIVITY_SLOTS, OVERRIDE_PREFIX
from steptrain.system.machine import usable_cores

SLOTS = OVERRIDE_PREFIX + ACTIVITY_SLOTS


def test_defaults_point_into_the_home_and_the_users_folder(desk):
    environ = host_settings(desk.home, {}, desk.folder).environ
    assert environ["STEPTRAIN_STORE"] == str(desk.home.path / "store")
    assert environ["STEPTRAIN_DATA_DIR"] == str(desk.folder / "data")
    assert environ[SLOTS] == str(usable_cores())


def test_the_users_settings_stand_and_folders_become_absolute(desk):
    environ = host_settings(desk.home, {"STEPTRAIN_STORE": "runs", SLOTS.upper(): "7"}, desk.folder).environ
    assert environ["STEPTRAIN_STORE"] == str(desk.folder / "runs")
    assert SLOTS not in environ
    config = host_settings(desk.home, {"STEPTRAIN_AZUREML_CONFIG": "config.json"}, desk.folder).environ
    assert config["STEPTRAIN_AZUREML_CONFIG"] == str(desk.folder / "config.json")
    blob = {"STEPTRAIN_STORE": "blob:runs"}
    assert blob.items() <= host_settings(desk.home, blob, desk.folder).environ.items()


def test_only_what_the_host_acts_on_changes_the_hashes(desk):
    def changed(**environ):
        before, after = (host_settings(desk.home, each, desk.folder) for each in ({}, environ))
        return before.settings_hash != after.settings_hash, before.storage_hash != after.storage_hash

    assert changed(PATH="elsewhere", STEPTRAIN_KEY="k", STEPTRAIN_DATA_DIR="./data") == (False, False)
    assert changed(STEPTRAIN_DATA_DIR="other") == (True, False)
    assert changed(AzureWebJobsStorage="UseDevelopmentStorage=true") == (True, True)


def test_code_is_allowed_on_loopback_unless_the_user_has_said_otherwise(desk):
    def allowed(environ, **how):
        return host_settings(desk.home, environ, desk.folder, **how).environ.get("STEPTRAIN_ALLOW_CODE")

    assert (allowed({}), allowed({"STEPTRAIN_ALLOW_CODE": "0"})) == ("1", "0")
    assert (allowed({}, loopback=False), allowed({"STEPTRAIN_ALLOW_CODE": "1"}, loopback=False)) == (None, "1")


def test_a_listed_secrets_value_changes_the_settings_hash(desk):
    def settings_hash(**environ):
        return host_settings(desk.home, {"STEPTRAIN_SECRETS": "A, TOKEN"} | environ, desk.folder).settings_hash

    assert settings_hash(TOKEN="old") != settings_hash(TOKEN="new") == settings_hash(TOKEN="new", OTHER="x")
