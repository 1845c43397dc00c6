<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="4" failures="1" disabled="1" errors="0" name="AllTests">
  <testsuite name="Ops" tests="4" failures="1" disabled="1" skipped="1" errors="0">
    <testcase name="Adds" status="run" result="completed" time="0." classname="Ops" />
    <testcase name="Rounds" status="run" result="completed" time="0." classname="Ops">
      <failure message="ops.cc:9&#x0A;rounding differs" type=""><![CDATA[ops.cc:9
rounding differs]]></failure>
    </testcase>
    <testcase name="TensorCores" status="run" result="skipped" time="0." classname="Ops" />
    <testcase name="DISABLED_Slow" status="notrun" result="suppressed" time="0." classname="Ops" />
  </testsuite>
</testsuites>
