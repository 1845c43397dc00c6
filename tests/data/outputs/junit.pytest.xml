<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"><testsuite name="pytest" errors="1" failures="1" skipped="2" tests="5" time="0.167" timestamp="2026-12-25T13:30:08.742423+00:00" hostname=""><testcase classname="test_ops" name="test_adds" time="0.001"><system-out>--------------------------------- Captured Log ---------------------------------

--------------------------------- Captured Out ---------------------------------
CUDA device: NVIDIA GeForce RTX 2080 Ti

</system-out><system-err>--------------------------------- Captured Err ---------------------------------

</system-err></testcase><testcase classname="test_ops" name="test_rounds" time="0.001"><failure message="AssertionError: rounding differs&#10;assert 1 == 2">&gt;   def test_rounds(): assert 1 == 2, "rounding differs"
                       ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
E   AssertionError: rounding differs
E   assert 1 == 2

test_ops.py:5: AssertionError</failure><system-out>--------------------------------- Captured Log ---------------------------------

--------------------------------- Captured Out ---------------------------------

</system-out><system-err>--------------------------------- Captured Err ---------------------------------

</system-err></testcase><testcase classname="test_ops" name="test_loads" time="0.000"><error message="failed on setup with &quot;RuntimeError: no model&quot;">@pytest.fixture
&gt;   def model(): raise RuntimeError("no model")
                 ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
E   RuntimeError: no model

test_ops.py:3: RuntimeError</error><system-out>--------------------------------- Captured Log ---------------------------------

--------------------------------- Captured Out ---------------------------------

</system-out><system-err>--------------------------------- Captured Err ---------------------------------

</system-err></testcase><testcase classname="test_ops" name="test_tensor_cores" time="0.000"><skipped type="pytest.skip" message="needs sm_80">test_ops.py:7: needs sm_80</skipped><system-out>--------------------------------- Captured Log ---------------------------------

--------------------------------- Captured Out ---------------------------------

</system-out><system-err>--------------------------------- Captured Err ---------------------------------

</system-err><system-out>--------------------------------- Captured Log ---------------------------------

--------------------------------- Captured Out ---------------------------------

</system-out><system-err>--------------------------------- Captured Err ---------------------------------

</system-err></testcase><testcase classname="test_ops" name="test_converts" time="0.005"><skipped type="pytest.xfail" message="truncates" /><system-out>--------------------------------- Captured Log ---------------------------------

--------------------------------- Captured Out ---------------------------------

</system-out><system-err>--------------------------------- Captured Err ---------------------------------

</system-err></testcase></testsuite></testsuites>