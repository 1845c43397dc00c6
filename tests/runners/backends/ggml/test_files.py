import pytest

from gate.engine.errors import UsageError
from gate.runners.backends.ggml.build import backend_name, find_build


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    "names",
    [
        ["bin/libggml.so", "bin/libggml-base.so", "bin/libggml-hip.so"],
        ["lib/libggml.0.9.4.dylib", "lib/libggml-base.0.9.4.dylib", "libexec/libggml-hip.so"],
        ["lib64/libggml.so.0", "lib64/libggml-base.so.0", "bin/libggml-hip.so"],
        ["src/libggml.so", "src/libggml-base.so", "src/ggml-hip/libggml-hip.so"],
        ["build/bin/libggml.dylib", "build/bin/libggml-base.dylib", "build/bin/libggml-hip.dylib"],
    ],
)
def test_a_build_is_found_in_each_usual_layout(tmp_path, names):
    make(tmp_path, *names)
    main, base, backend = (tmp_path.resolve() / name for name in names)

    build = find_build(tmp_path)

    assert (build.main, build.base, build.backends) == (main, base, {"ggml-rocm": [backend]})


def test_cpu_variants_are_one_backend(tmp_path):
    make(tmp_path, "libggml.so", "libggml-cpu-haswell.so", "libggml-cpu-armv8.2_1.so")

    assert {name: len(paths) for name, paths in find_build(tmp_path).backends.items()} == {"ggml-cpu": 2}


def test_an_older_version_left_in_the_folder_is_passed_over(tmp_path):
    make(tmp_path, "libggml.so.0.9.4", "libggml.so.0.12.0")
    (tmp_path / "libggml.so").symlink_to("libggml.so.0.12.0")

    assert find_build(tmp_path).main.name == "libggml.so.0.12.0"


def refusal(folder, root):
    with pytest.raises(UsageError) as error:
        find_build(folder)
    return str(error.value).replace(str(root), "ROOT")


def test_a_static_build_is_told_how_to_become_shared(tmp_path, snapshot):
    make(tmp_path, "ggml/src/libggml.a")

    assert refusal(tmp_path, tmp_path) == snapshot


def test_a_registry_and_its_file_get_one_name():
    assert backend_name("MTL") == backend_name("Metal") == backend_name("metal") == "ggml-metal"
    assert backend_name("ROCm") == backend_name("hip") == "ggml-rocm"


def test_a_library_in_place_of_its_folder_is_told_so(tmp_path, snapshot):
    make(tmp_path, "libggml.so")

    assert refusal(tmp_path / "libggml.so", tmp_path) == snapshot
