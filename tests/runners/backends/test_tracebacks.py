from gate.runners.backends.tracebacks import crash_details


def test_a_debuggers_stack_does_not_hide_the_assertion():
    stack = "".join(f"#{number} 0x5581 in run ()\n" for number in range(9))

    assert crash_details(f"ggml-cpu.c:5: fatal error\n[New LWP 7]\n{stack}") == "\nggml-cpu.c:5: fatal error"
