import pytest

from gate.engine.hardware import cards, devices


@pytest.mark.parametrize(
    ("spelling", "architecture", "generation"),
    [
        ("GeForce GTX 1080 Ti", "sm_61", "Pascal"),
        ("Tesla P100-PCIE-16GB", "sm_60", "Pascal"),
        ("V100-SXM2 16 GB", "sm_70", "Volta"),
        ("rtx2080ti", "sm_75", "Turing"),
        ("Quadro T2000", "sm_75", "Turing"),
        ("Quadro RTX 6000", "sm_75", "Turing"),
        ("RTX A6000", "sm_86", "Ampere"),
        ("NVIDIA RTX 6000 Ada Generation", "sm_89", "Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm_120", "Blackwell"),
        ("RTX 2050", "sm_86", "Ampere"),
        ("A100-PCIE 40 GB", "sm_80", "Ampere"),
        ("NVIDIA A10", "sm_86", "Ampere"),
        ("NVIDIA H200", "sm_90", "Hopper"),
        ("AMD Radeon RX 6700 XT (RADV NAVI22)", "gfx1031", "RDNA 2"),
        ("AMD Radeon Graphics, gfx1151 (0x1151)", "gfx1151", "RDNA 3.5"),
        ("AMD Radeon Graphics", "", ""),
        ("RTX 6000", "", ""),
        ("RTX 7090", "", ""),
        ("Apple M4", "", ""),
    ],
)
def test_a_name_implies_an_architecture_only_where_it_is_certain(spelling, architecture, generation):
    assert (cards.architecture_of(spelling), cards.generation(architecture)) == (
        architecture,
        generation,
    )


@pytest.mark.parametrize(
    ("spelling", "vendor", "expected"),
    [
        ("535.309.01", "NVIDIA", ("NVIDIA", "535.309.01")),
        ("32.0.15.6590", "NVIDIA", ("NVIDIA", "565.90")),
        ("4.6.0 NVIDIA 565.90", "NVIDIA", ("NVIDIA", "565.90")),
        ("565,9", "NVIDIA", ("NVIDIA", "565.90")),
        ("1493811200", "NVIDIA", ("NVIDIA", "356.39")),
        ("CUDA 12.4", "NVIDIA", ("CUDA", "12.4")),
        ("0x8000cb", "AMD", ("AMD", "2.0.203")),
        ("2149543936", "Qualcomm", ("Qualcomm", "512.503.0")),
        ("2025.Q2.1 (LLPC)", "AMD", ("AMDVLK", "2025.Q2.1")),
        ("24.12.1 (32.0.12033.1030)", "AMD", ("AMD Windows", "24.12.1")),
        ("24.12.1", "AMD", ("", "24.12.1")),
        ("Mesa 20.3.5 (ACO)", "AMD", ("Mesa radv", "20.3.5")),
        ("Mesa 26.0.0-devel", "Apple", ("Mesa", "26.0.0-devel")),
        ("Mesa 22.3.6 (LLVM 15.0.6)", "software", ("Mesa llvmpipe", "22.3.6")),
        ("26.2.3", "software", ("Mesa llvmpipe", "26.2.3")),
        ("0.2.2209", "Apple", ("MoltenVK", "1.4.1")),
        ("32.0.101.8860", "Intel", ("Intel Windows", "101.8860")),
        ("8425", "Intel", ("Intel Windows", "101.8425")),
        ("26.31.39395.13", "Intel", ("Intel compute-runtime", "26.31.39395.13")),
        ("6.2.41133-dd7f95766", "AMD", ("ROCm", "6.2")),
        ("", "NVIDIA", ("", "")),
    ],
)
def test_a_drivers_family_and_version(spelling, vendor, expected):
    assert devices.identify(spelling, vendor=vendor, backend="vulkan") == expected
