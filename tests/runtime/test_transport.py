from lpadp.runtime.transport import packed, unpacked

MODEL_FILE = """
import functools

@functools.cache
def ways(n):
    return 1 if n < 2 else ways(n - 1) + ways(n - 2)
"""


def test_a_model_files_cached_function_is_sent_by_value():
    names = {"__name__": "a_model_file"}
    exec(MODEL_FILE, names)
    assert unpacked(packed(names["ways"], "a function"))(80) == 37_889_062_373_143_906
