<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="nextest-run" tests="3" failures="1" errors="0">
    <testsuite name="sample::kernels" tests="3" disabled="0" errors="0" failures="1">
        <testcase name="adds" classname="sample::kernels" time="0.004">
        </testcase>
        <testcase name="rounds" classname="sample::kernels" time="0.004">
            <failure type="test failure">rounding differs</failure>
            <rerunFailure type="test failure">rounding differs</rerunFailure>
        </testcase>
        <testcase name="reduces" classname="sample::kernels" time="0.004">
            <flakyFailure type="test failure">sum differs
                <system-out>running 1 test</system-out>
            </flakyFailure>
        </testcase>
    </testsuite>
</testsuites>
