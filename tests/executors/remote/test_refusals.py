import pytest

from steptrain.executors.remote.refusals import find_refusal, refusal

# As a job of the first release prints it.
RELEASED = 'steptrain cannot run here: ["bad_setting", "requirements: pip could not install them"]'


@pytest.mark.parametrize("printed", [RELEASED, f"starting\n(worker 0) {RELEASED} [repeated 2x] ['a'] [\"b\"]\nbye"])
def test_the_line_of_a_job_from_the_first_release_is_understood(printed):
    assert find_refusal(printed) == ("bad_setting", "requirements: pip could not install them")


def test_the_code_is_found_whatever_the_message_says():
    message = 'unavailable"] bad_setting\n["'
    assert find_refusal(refusal("bad_data", message)) == ("bad_data", message)


@pytest.mark.parametrize("rest", ["", "no reason", '["cut short', '["one"]', '"ab"', "7"])
def test_other_text_is_no_refusal(rest):
    assert find_refusal(f"steptrain cannot run here: {rest}") is None
