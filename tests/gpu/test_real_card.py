"""What only a real card can show. It should be otherwise idle, with 8 GiB or more."""

import importlib.util
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.timeout(900)

MIB = 1 << 20
LIMIT = 4000 * MIB
# Rounding and lazily loaded code, which the daemon finds only afterwards.
UNSEEN = 100 * MIB


@pytest.fixture
def tensorrt(card):
    if not all(map(importlib.util.find_spec, ("tensorrt", "onnx", "onnxscript"))):
        pytest.skip("needs tensorrt, onnx and onnxscript")


@pytest.mark.parametrize("route", ["plain", "pitched", "managed", "pool", "virtual", "array"])
def test_pytorch_and_another_allocator_draw_on_one_budget(work, route):
    seen = work("fill", route, share="--memory 4000Mi")
    assert (seen["status"], seen["total"]) == (2, LIMIT)
    assert seen["on_card"] <= LIMIT + UNSEEN
    assert seen["counted"] == pytest.approx(seen["on_card"], abs=UNSEEN)


@pytest.mark.parametrize("setting", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_each_of_pytorchs_allocators_stops_at_the_limit(work, setting):
    seen = work(
        "fill_with_torch",
        share="--memory 4000Mi",
        under=["env", f"PYTORCH_CUDA_ALLOC_CONF={setting}"],
    )
    assert 20 <= seen["blocks"] <= 31
    assert seen["on_card"] <= LIMIT + UNSEEN


def test_cublas_can_be_the_first_to_use_the_card(work):
    assert work("cublas_first", share="--memory 4Gi") == 0


def test_the_card_keeps_its_identity(work):
    assert work("identity", share="--memory 2Gi --cores 30") == work("identity")


def test_nvidia_smi_shows_the_share(work):
    seen = work("nvidia_smi", share="--memory 2560Mi")
    assert (seen["total"], seen["only_us"]) == (2560, True)


def test_a_global_capture_survives_metering_in_another_thread(work):
    assert work("capture_beside_a_thread", share="--memory 2Gi --cores 50") == 2000


@pytest.mark.parametrize("load", ["products_per_second", "convolutions_per_second"])
def test_cublas_and_cudnn_are_held_to_a_cap(work, load):
    assert work(load, 15, share="--memory 4Gi --cores 30") / work(load, 5) == pytest.approx(
        0.3, abs=0.03
    )


def test_two_tenants_split_the_card(work):
    alone = work("products_per_second", 5)
    with ThreadPoolExecutor() as pool:
        rates = pool.map(
            lambda cores: work("products_per_second", 30, share=f"--memory 2Gi --cores {cores}"),
            (30, 70),
        )
    assert [rate / alone for rate in rates] == pytest.approx([0.3, 0.7], abs=0.07)


def test_a_job_finishes_under_a_profiler(work, tmp_path):
    if not shutil.which("nsys"):
        pytest.skip("needs Nsight Systems")
    profiler = ["nsys", "profile", "--output", tmp_path / "report"]
    assert work("three_processes", share="--memory 6Gi --cores 90", under=profiler) == [0, 0, 0]


def test_tensorrt_builds_on_a_share_and_loads_what_the_whole_card_built(work, tensorrt, tmp_path):
    share = "--memory 4Gi --cores 50"
    assert work("build_engine", tmp_path / "part", share=share) > 0
    work("build_engine", tmp_path / "whole")
    assert work("inferences_per_second", tmp_path / "whole", 1, share=share) > 0


def test_tensorrt_below_its_share_keeps_its_throughput(work, tensorrt, tmp_path):
    work("build_engine", tmp_path / "engine")
    bare = work("inferences_per_second", tmp_path / "engine", 10)
    limited = work(
        "inferences_per_second", tmp_path / "engine", 10, share="--memory 4Gi --cores 99"
    )
    assert limited / bare > 0.97


def test_pytorch_computes_in_spilled_memory(work):
    seen = work("sum_past_the_limit", share="--memory 2Gi --spill 3Gi")
    assert seen["total"] == 1 << 30
    assert seen["on_card"] <= 2048 * MIB + UNSEEN
