<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="(empty)"
	tests="4"
	failures="1"
	disabled="1"
	skipped="1"
	hostname=""
	time="0"
	timestamp="2026-12-25T13:30:09"
	>
	<testcase name="adds" classname="adds" time="0.00279169" status="run">
		<system-out></system-out>
	</testcase>
	<testcase name="rounds" classname="rounds" time="0.00453645" status="fail">
		<failure message=""/>
		<system-out>rounding differs
</system-out>
	</testcase>
	<testcase name="skips" classname="skips" time="0.0134972" status="notrun">
		<skipped message="SKIP_RETURN_CODE=77"/>
		<system-out></system-out>
	</testcase>
	<testcase name="off" classname="off" time="0" status="disabled">
		<system-out>Disabled</system-out>
	</testcase>
</testsuite>
